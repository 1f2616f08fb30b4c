"""PCSFTr on Sydney-Captions, with the paper's stated settings."""

_base_ = ["ucm.py"]
dataset = dict(type="Sydney")
model = dict(backbone=dict(image_size=384))
