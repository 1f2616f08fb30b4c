"""Prerequisite: train the detector ``model.regions`` on a dataset's boxes."""

_base_ = ["../_base_/cosine.py"]

task = "detector"
model = dict(type="Detector")

train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=12, val_interval=3)
