"""The instant model on RSICD, with the features of best/rsicd."""

task = "instant"
dataset = dict(type="RSICD", hold_out=True)
published = "PCSFTr"
precision = "auto"
model = dict(type="Instant", backbone=dict(type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4))
