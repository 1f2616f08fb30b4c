"""Ablation: channel attention alone."""

_base_ = ["../ucm.py"]
model = dict(encoder=dict(block=dict(_delete_=True, type="CMSA")))
published = "Baseline_c"
