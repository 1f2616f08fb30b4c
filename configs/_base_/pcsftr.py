"""The PCSFTr model, on a backbone that is first tuned on scenes."""

model = dict(
    type="CaptionModel",
    dim=512,
    backbone=dict(type="Timm", name="resnet18.a1_in1k", image_size=224),
    encoder=dict(
        num_layers=1,
        dropout=0.4,
        block=dict(type="Parallel", branches=[dict(type="PMSA", num_heads=8), dict(type="CMSA")], fusion="FF"),
    ),
    decoder=dict(type="SemanticTransformer", num_layers=1, num_heads=8, dropout=0.3),
)
prerequisites = dict(scene=dict(config="scene/tune", model=dict(backbone="${model.backbone}")))
init_from = dict(backbone="@scene")
loss = dict(type="CrossEntropy", label_smoothing=0.1)
search = dict(type="BeamSearch", beam_size=3, length_penalty=0.3)
