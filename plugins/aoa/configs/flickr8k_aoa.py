"""AoANet, with the features and budget of a2c/flickr8k_xe (needs plugins/detr_regions)."""

_base_ = ["modcap::a2c/flickr8k_xe.py"]
model = dict(
    encoder=dict(_delete_=True, type="AoAEncoder", num_layers=6, num_heads=8, dropout=0.2),
    decoder=dict(_delete_=True, type="AoADecoder", num_heads=8, dropout=0.2),
)
# The refining layers have the paper's rate, 2e-4. At ten times that, the model loses sight of the image.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"encoder.layers": dict(lr_mult=0.1)}))
