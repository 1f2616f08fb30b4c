"""A Transformer of 3 + 3 layers, with the features and budget of a2c/flickr8k_xe (needs plugins/detr_regions)."""

_base_ = ["../a2c/flickr8k_xe.py"]
model = dict(
    encoder=dict(num_layers=3, block=dict(type="Vanilla", num_heads=8)),
    decoder=dict(_delete_=True, type="Transformer", num_layers=3, num_heads=8, dropout=0.2),
)
# At the rate of the other parts, the encoder's layers learn badly.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"encoder.layers": dict(lr_mult=0.1)}))
