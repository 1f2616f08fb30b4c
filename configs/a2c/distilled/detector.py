"""Train a Faster R-CNN on the boxes that DETR finds in Flickr8k (needs the det extra and plugins/detr_regions)."""

_base_ = ["../../_stages_/detector.py", "../../_base_/light_detector.py"]

dataset = dict(type="Subset", dataset=dict(type="Flickr8k"), val=200, test=100)
teacher = dict(type="DetrRegions", image_size=448, max_regions=40, min_score=0.7)
# Epochs are chosen by F1, which counts every box that is kept.
model = dict(regions=dict(**_base_.light_regions, min_score=0.5))

flip = True
train_sizes = [128, 160, 192, 224, 256, 320, 384]
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=7e-4), clip_grad=dict(max_norm=10.0))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=200),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
train_cfg = dict(max_epochs=5, val_interval=1)
