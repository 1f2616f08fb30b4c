"""Ablation of the fast recipe: channel attention alone."""

_base_ = ["ff.py"]
model = dict(encoder=dict(block=dict(_delete_=True, type="CMSA")))
published = "Baseline_c"
