"""A short warm-up, then a cosine to zero at the last update."""

param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
