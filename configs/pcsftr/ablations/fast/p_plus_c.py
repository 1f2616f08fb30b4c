"""Ablation of the fast recipe: both attentions, summed."""

_base_ = ["../../ucm_fast.py"]
model = dict(encoder=dict(block=dict(fusion="sum")))
published = "Baseline_p+c"
