"""The same with its sites kept whole, and no scene stage."""

_base_ = ["small.py"]
dataset = dict(columns=dict(group="site"))
init_from = dict(backbone=None)
