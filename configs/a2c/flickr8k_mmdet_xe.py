"""a2c/flickr8k_xe on the regions of mmdet's published Faster R-CNN (needs the det extra)."""

_base_ = ["flickr8k_xe.py"]
model = dict(regions=dict(_delete_=True, type="MMDetRegions", image_size=1333, short_side=800))
