"""PCSFTr on DINOv2, trained twice as long, and scored by the running mean of its weights."""

_base_ = ["dinov2.py", "../../_base_/averaged.py"]
train_cfg = dict(max_epochs=16)
