"""A small PCSFTr on generated scenes. It needs no download."""

_base_ = ["../_base_/pcsftr.py", "../_base_/cosine.py"]

dataset = dict(type="GeneratedScenes")
model = dict(
    dim=64,
    backbone=dict(name="resnet10t", weights=None, image_size=96, options=dict(channels=(16, 32, 48, 64), stem_width=8)),
    # Scenes alone teach a backbone with random weights neither colours nor counts, so it goes on learning.
    train_backbone=True,
    encoder=dict(dropout=0.0),
    decoder=dict(num_heads=4, dropout=0.0),
)
augmentation = [dict(type="RandomOrientation")]
prerequisites = dict(scene=dict(augmentation="${augmentation}", train_cfg=dict(max_epochs=10)))
loss = dict(label_smoothing=0.0)
metrics = ["BLEU", "ROUGE_L", "CIDEr"]

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=14, val_interval=2)
