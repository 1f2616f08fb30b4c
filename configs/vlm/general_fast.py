"""The `general-fast` model as it is, scored as `vlm/general` is."""

_base_ = ["general.py"]

model = dict(backbone=dict(int8_image_size=320))
search = dict(beam_size=1, min_length=6)
