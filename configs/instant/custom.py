"""The instant model on your own images, where captions repeat: add --data FILE --images DIR."""

task = "instant"
dataset = dict(type="Custom")
model = dict(type="Instant", backbone=dict(type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4))
