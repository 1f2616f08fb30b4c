"""Our best model on RSICD: PCSFTr on frozen SigLIP, whose captions a regression helps to rank."""

_base_ = ["ucm.py"]

dataset = dict(type="RSICD", hold_out=True)
precision = "auto"
model = dict(
    backbone=dict(_delete_=True, type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4),
    encoder=dict(dropout=0.3),
    decoder=dict(dropout=0.1),
)
train_cfg = dict(max_epochs=10)
