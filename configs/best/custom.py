"""The recommended recipe for your own views from above, with or without scene labels: add --data FILE --images DIR."""

_base_ = ["ucm.py"]

dataset = dict(type="Custom")
published = None
precision = "auto"
model = dict(backbone=dict(_delete_=True, type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4))
vocabulary = dict(type="Subwords")
train_dataloader = dict(batch_size=8)
# Whole epochs until there have been this many updates: 40 for 80 training images, and 10 from 320.
train_cfg = dict(_delete_=True, min_updates=400, min_epochs=10, val_interval=1000)
