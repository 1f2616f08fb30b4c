"""The A2C paper's captioner on a ResNet-50 grid and Faster R-CNN regions of your images, with cross-entropy alone."""

_base_ = ["../_base_/a2c.py", "../_base_/cosine.py"]

dataset = dict(type="Custom")
model = dict(
    dim=256,
    backbone=dict(name="resnet50.a1_in1k"),
    encoder=dict(dropout=0.2),
    decoder=dict(dropout=0.2),
)
vocabulary = dict(type="Subwords", min_count=1)
search = dict(length_penalty=0.5, max_length=None)  # As long as the training captions need.

train_dataloader = dict(batch_size=16)
val_dataloader = dict(batch_size=100)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.1, fused=True), clip_grad=dict(max_norm=1.0))
train_cfg = dict(max_epochs=15)
