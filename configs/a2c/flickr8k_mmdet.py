"""a2c/flickr8k on the regions of mmdet's published Faster R-CNN (needs the det extra)."""

_base_ = ["flickr8k.py"]
prerequisites = dict(policy=dict(config="a2c/flickr8k_mmdet_xe"))
