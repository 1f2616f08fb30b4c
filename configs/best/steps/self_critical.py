"""The best recipe on UCM-Captions, then self-critical training with CIDEr-D."""

_base_ = ["../../pcsftr/rl/self_critical.py"]

prerequisites = dict(policy=dict(config="best/ucm"))
search = dict(_delete_=True, type="Consensus")
