"""The demo, shrunk. Its 49 training images leave a last batch of one."""

_base_ = ["modcap::demo/pcsftr.py"]

dataset = dict(num_images=61, size=64)
model = dict(
    dim=32,
    train_backbone=False,
    backbone=dict(image_size=64, options=dict(channels=(8, 8, 8, 16))),
    encoder=dict(dropout=0.1),
    decoder=dict(dropout=0.1),
)
augmentation = []
prerequisites = dict(scene=dict(train_cfg=dict(max_epochs=2)))
search = dict(max_length=12)
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(lr=2e-2))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False)]
train_cfg = dict(max_epochs=3, val_interval=1)
