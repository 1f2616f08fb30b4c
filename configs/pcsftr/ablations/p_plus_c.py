"""Ablation: both attentions, summed."""

_base_ = ["../ucm.py"]
model = dict(encoder=dict(block=dict(fusion="sum")))
published = "Baseline_p+c"
