"""A small A2C captioner on generated scenes, with cross-entropy alone, on regions of its own detector."""

_base_ = ["../_base_/a2c.py", "../_base_/small_detector.py", "../_base_/cosine.py"]

dataset = dict(type="GeneratedScenes")
model = dict(
    dim=64,
    backbone=dict(name="resnet10t", weights=None, image_size=96, options=dict(channels=(16, 32, 48, 64), stem_width=8)),
    regions=dict(
        _delete_=True,
        type="MMDetRegions",
        config=dict(model="${detector}"),
        classes=["boat", "house", "plane", "tank"],
        weights=None,
        image_size=128,
        max_regions=6,
        min_score=0.5,
    ),
    encoder=dict(dropout=0.0),
    decoder=dict(num_heads=4, dropout=0.0),
)
prerequisites = dict(
    scene=dict(config="scene/tune", model=dict(backbone="${model.backbone}"), train_cfg=dict(max_epochs=3)),
    detector=dict(config="_stages_/detector", model=dict(regions="${model.regions}")),
)
init_from = dict(backbone="@scene", regions="@detector")
metrics = ["BLEU", "ROUGE_L", "CIDEr"]

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=5e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=16, val_interval=4)
