"""a2c/custom with the regions of mmdet's Faster R-CNN (needs the det extra): add --data FILE --images DIR."""

_base_ = ["custom.py"]
prerequisites = dict(policy=dict(config="a2c/custom_regions_xe"))
