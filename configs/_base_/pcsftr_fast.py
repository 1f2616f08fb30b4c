"""PCSFTr for a CPU: smaller images, half the width and a short schedule."""

_base_ = ["pcsftr.py", "cosine.py"]

dataset = dict(type="UCM")
published = "PCSFTr"
model = dict(dim=256, backbone=dict(image_size=128, frozen_stages=3))

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=8)
