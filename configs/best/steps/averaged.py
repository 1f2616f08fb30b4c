"""PCSFTr on DINOv2, trained twice as long, and scored by the running mean of its weights."""

_base_ = ["dinov2.py"]
train_cfg = dict(max_epochs=16)
# Validate and keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
