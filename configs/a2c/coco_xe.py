"""The A2C paper's captioner on MS-COCO, with cross-entropy alone."""

_base_ = ["../_base_/a2c.py", "../_base_/cosine.py"]

dataset = dict(type="COCO")

train_dataloader = dict(batch_size=32)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=5e-4, fused=True), clip_grad=dict(max_norm=1.0))
train_cfg = dict(max_epochs=15)
