"""Our best model on UCM-Captions: PCSFTr on frozen DINOv2 and SigLIP, whose captions a regression helps to rank."""

_base_ = ["../_base_/cosine.py"]

dataset = dict(type="UCM")
published = "PCSFTr"
model = dict(
    type="CaptionModel",
    dim=256,
    backbone=dict(
        type="Joined",
        backbones=[
            dict(type="HuggingFace", weights="facebook/dinov2-base", grid=4),
            dict(type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4),
        ],
    ),
    encoder=dict(
        type="StandardizedEncoder",
        num_layers=1,
        dropout=0.4,
        block=dict(type="Parallel", branches=[dict(type="PMSA", num_heads=8), dict(type="CMSA")], fusion="FF"),
    ),
    decoder=dict(type="SemanticTransformer", num_layers=1, num_heads=8, dropout=0.3),
)
loss = dict(type="CrossEntropy", label_smoothing=0.1)
search = dict(type="RegressionConsensus")

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True))
# Only the last epoch is validated, as the validation images can prefer a half-trained one by chance.
train_cfg = dict(max_epochs=14, val_interval=1000)
# Keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
