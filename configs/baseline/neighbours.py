"""The baseline to beat: the consensus caption of the 30 most similar training images."""

task = "neighbours"
dataset = dict(type="UCM")
model = dict(
    type="NearestNeighbours",
    neighbours=30,
    backbone=dict(type="Timm", name="resnet18.a1_in1k", image_size=224, frozen_stages=3),
)
prerequisites = dict(scene=dict(config="scene/tune", model=dict(backbone="${model.backbone}")))
init_from = dict(backbone="@scene")
