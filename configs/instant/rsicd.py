"""The instant model on RSICD, with the light backbone of best/rsicd."""

task = "instant"
dataset = dict(type="RSICD", hold_out=True)
published = "PCSFTr"
model = dict(type="Instant", backbone=dict(type="HuggingFace", weights="facebook/dinov2-small", grid=4, image_size=168))
