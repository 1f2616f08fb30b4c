"""The `general-fast` model as it is, scored as `vlm/general` is."""

_base_ = ["general.py"]

model = dict(backbone=dict(int8_image_size=320))
