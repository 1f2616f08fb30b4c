"""Our best single model on UCM-Captions: the fast PCSFTr on frozen DINOv2, averaged, with consensus decoding."""

_base_ = ["../pcsftr/ucm_fast.py"]

model = dict(backbone=dict(_delete_=True, type="HuggingFace", weights="facebook/dinov2-base", grid=4))
init_from = dict(backbone=None)
search = dict(_delete_=True, type="Consensus")

train_cfg = dict(max_epochs=16)
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
