"""Ablation of the fast recipe: positional attention alone."""

_base_ = ["ff.py"]
model = dict(encoder=dict(block=dict(_delete_=True, type="PMSA", num_heads=8)))
published = "Baseline_p"
