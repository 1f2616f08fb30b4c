"""A lighter `best/rsicd`, on DINOv2-small and with plain consensus decoding. Its folder holds no training caption."""

_base_ = ["../../_base_/cosine.py"]

dataset = dict(type="RSICD", hold_out=True)
published = "PCSFTr"
model = dict(
    type="CaptionModel",
    dim=256,
    backbone=dict(type="HuggingFace", weights="facebook/dinov2-small", grid=4, image_size=168),
    encoder=dict(
        num_layers=1,
        dropout=0.1,
        block=dict(type="Parallel", branches=[dict(type="PMSA", num_heads=8), dict(type="CMSA")], fusion="FF"),
    ),
    decoder=dict(type="SemanticTransformer", num_layers=1, num_heads=8, dropout=0.1),
)
loss = dict(type="CrossEntropy", label_smoothing=0.1)
search = dict(type="Consensus")

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=14)
# Validate and keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
