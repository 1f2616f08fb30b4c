"""The best recipe for UCM-Captions on RSICD, with a lighter DINOv2 and less dropout for five times the images."""

_base_ = ["ucm.py"]

dataset = dict(type="RSICD", hold_out=True)
model = dict(
    backbone=dict(weights="facebook/dinov2-small", image_size=168),
    encoder=dict(dropout=0.1),
    decoder=dict(dropout=0.1),
)
train_cfg = dict(max_epochs=14)
