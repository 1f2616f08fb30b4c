"""PCSFTr on your own views from above: add --data FILE --images DIR."""

_base_ = ["ucm_fast.py"]

dataset = dict(type="Custom")
published = None
model = dict(backbone=dict(image_size=224))

train_dataloader = dict(batch_size=8)
train_cfg = dict(max_epochs=20)
