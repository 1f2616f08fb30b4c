"""The A2C paper on MS-COCO: cross-entropy, reward network, value network, then A2C."""

_base_ = ["../_base_/reinforce.py"]

dataset = dict(type="COCO")
prerequisites = dict(policy=dict(config="a2c/coco_xe"))
loss = dict(xe_weight=0.5, max_length=20)
train_cfg = dict(max_epochs=5)
