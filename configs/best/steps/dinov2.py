"""The fast PCSFTr on UCM-Captions, with frozen DINOv2 in place of the scene-tuned ResNet."""

_base_ = ["../../pcsftr/ablations/fast/ff.py"]

model = dict(backbone=dict(_delete_=True, type="HuggingFace", weights="facebook/dinov2-base", grid=4))
init_from = dict(backbone=None)
