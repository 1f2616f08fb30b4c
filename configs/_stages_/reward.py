"""Prerequisite: the image-text reward network, on the features of the captioner ``policy``."""

_base_ = ["../_base_/cosine.py"]

task = "reward"
model = dict(type="RewardNetwork", dim=512)

train_dataloader = dict(batch_size=128)
val_dataloader = dict(batch_size=128)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.1, fused=True))
train_cfg = dict(max_epochs=8)
