"""A small PCSFTr with a scene stage, on a table that has no splits and lists copies."""

dataset = dict(type="Custom", annotations="captions.csv")
model = dict(
    type="CaptionModel",
    dim=16,
    backbone=dict(
        type="Timm", name="resnet10t", weights=None, image_size=64, options=dict(channels=(4, 4, 4, 8), stem_width=4)
    ),
    encoder=dict(
        num_layers=1,
        ff_ratio=1,
        dropout=0.0,
        block=dict(type="Parallel", branches=[dict(type="PMSA", num_heads=2), dict(type="CMSA")]),
    ),
    decoder=dict(type="SemanticTransformer", num_heads=2, ff_ratio=1, dropout=0.0),
)
prerequisites = dict(scene=dict(config="scene.py", model=dict(backbone="${model.backbone}")))
init_from = dict(backbone="@scene")
search = dict(type="BeamSearch", max_length=12)
metrics = ["BLEU", "ROUGE_L", "CIDEr"]
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-2))
train_cfg = dict(max_epochs=6, val_interval=2)
