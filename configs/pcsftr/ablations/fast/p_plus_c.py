"""Ablation of the fast recipe: both attentions, summed."""

_base_ = ["ff.py"]
model = dict(encoder=dict(block=dict(fusion="sum")))
published = "Baseline_p+c"
