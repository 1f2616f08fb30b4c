"""A2C with the cosine reward on Flickr8k (needs plugins/detr_regions)."""

_base_ = ["../_base_/reinforce.py"]

dataset = dict(type="Flickr8k")
prerequisites = dict(
    policy=dict(config="a2c/flickr8k_xe"), reward=dict(model=dict(dim=256)), value=dict(model=dict(dim=128))
)
loss = dict(gae_lambda=1.0, center=True, xe_weight=0.1, temperature=0.5, max_length=16)
search = dict(length_penalty=0.5)

val_dataloader = dict(batch_size=100)
optim_wrapper = dict(optimizer=dict(lr=2e-4))
train_cfg = dict(max_epochs=2)
