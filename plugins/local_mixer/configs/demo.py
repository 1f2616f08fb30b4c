"""The demo, with LocalMixer in place of CMSA."""

_base_ = ["modcap::demo/pcsftr.py"]
model = dict(encoder=dict(block=dict(branches=[dict(type="PMSA"), dict(type="LocalMixer")])))
