"""The A2C paper's captioner, with its models and dimensions."""

model = dict(
    type="CaptionModel",
    dim=512,
    backbone=dict(type="Timm", name="resnet101.a1_in1k", image_size=224),
    regions=dict(
        type="MMDetRegions", config="faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", image_size=1333, short_side=800
    ),
    encoder=dict(positional=False),
    decoder=dict(type="AttentionLSTM", semantic_layers=1, num_heads=8),
)
vocabulary = dict(min_count=5)
loss = dict(type="CrossEntropy")
search = dict(type="BeamSearch", beam_size=3, max_length=20)
