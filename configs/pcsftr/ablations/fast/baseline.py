"""Ablation of the fast recipe: no encoder layer."""

_base_ = ["ff.py"]
model = dict(encoder=dict(num_layers=0))
published = "Baseline"
