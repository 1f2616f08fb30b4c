"""Ablation: no encoder layer."""

_base_ = ["../ucm.py"]
model = dict(encoder=dict(num_layers=0))
published = "Baseline"
