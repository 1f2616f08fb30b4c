"""A captioner on Flickr8k that sees DETR's regions and nothing else."""

_base_ = ["modcap::a2c/flickr8k_xe.py"]
model = dict(backbone=None)
