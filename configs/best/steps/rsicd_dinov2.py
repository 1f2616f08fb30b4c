"""A lighter `best/rsicd`, on DINOv2-small and with plain consensus decoding. Its folder holds no training caption."""

_base_ = ["consensus.py"]

dataset = dict(type="RSICD", hold_out=True)
model = dict(
    backbone=dict(weights="facebook/dinov2-small", image_size=168),
    encoder=dict(dropout=0.1),
    decoder=dict(dropout=0.1),
)
train_cfg = dict(max_epochs=14)
