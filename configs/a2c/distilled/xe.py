"""a2c/flickr8k_xe on the regions of a2c/distilled/detector (needs the det extra and plugins/detr_regions)."""

_base_ = ["../flickr8k_xe.py", "../../_base_/light_detector.py"]

model = dict(regions=dict(_delete_=True, **_base_.light_regions))
prerequisites = dict(
    detector=dict(config="a2c/distilled/detector", dataset=dict(type="Subset", dataset="${dataset}", val=200, test=100))
)
init_from = dict(regions="@detector")
