"""PCSFTr on UCM-Captions, with the paper's stated settings."""

_base_ = ["../_base_/pcsftr.py"]

dataset = dict(type="UCM")
published = "PCSFTr"
model = dict(backbone=dict(frozen_stages=3), encoder=dict(ff_ratio=1), decoder=dict(ff_ratio=2))

# The paper has batches of 8 at a rate of 3e-5. Our 8 images bring five captions each, which makes a fifth
# of the updates that 8 image-caption pairs would, so the rate is five times the paper's.
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=5 * 3e-5, fused=True))
param_scheduler = dict(type="StepLR", step_size=3, gamma=0.8)
train_cfg = dict(max_epochs=20)
# Validate and keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
