"""The A2C demo's captioner, shrunk."""

_base_ = ["modcap::demo/a2c_xe.py"]

dataset = dict(num_images=61, size=64)
model = dict(
    dim=16,
    backbone=dict(image_size=32, options=dict(channels=(8, 8, 8, 16))),
    regions=dict(image_size=64, min_score=0.05),
)
init_from = dict(backbone=None)
prerequisites = dict(detector=dict(train_cfg=dict(max_epochs=2, val_interval=1)))
vocabulary = dict(min_count=1)
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(lr=2e-2))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(max_epochs=3)
