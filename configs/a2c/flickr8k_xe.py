"""The A2C paper's captioner at half width on Flickr8k, with ResNet-50 and DETR (needs plugins/detr_regions)."""

_base_ = ["../_base_/a2c.py", "../_base_/cosine.py"]

dataset = dict(type="Flickr8k")
model = dict(
    dim=256,
    backbone=dict(name="resnet50.a1_in1k"),
    regions=dict(_delete_=True, type="DetrRegions", image_size=256, max_regions=16),
    encoder=dict(dropout=0.2),
    decoder=dict(dropout=0.2),
)
search = dict(length_penalty=0.5)

train_dataloader = dict(batch_size=32)
val_dataloader = dict(batch_size=100)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.1, fused=True), clip_grad=dict(max_norm=1.0))
train_cfg = dict(max_epochs=8)
