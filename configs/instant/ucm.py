"""UCM-Captions in seconds, once the features are stored: the training caption with the highest expected CIDEr."""

task = "instant"
dataset = dict(type="UCM")
published = "PCSFTr"
model = dict(
    type="Instant",
    backbone=dict(
        type="Joined",
        backbones=[
            dict(type="HuggingFace", weights="facebook/dinov2-base", grid=4),
            dict(type="HuggingFace", weights="google/siglip-base-patch16-224", grid=4),
        ],
    ),
)
