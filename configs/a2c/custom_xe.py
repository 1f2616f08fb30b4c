"""The A2C paper's decoder on a ResNet-50 grid of your own images, with no detector and with cross-entropy alone."""

_base_ = ["custom_regions_xe.py"]
model = dict(regions=None)
