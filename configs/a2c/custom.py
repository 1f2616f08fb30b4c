"""Cross-entropy, then A2C, on your own photographs, with no detector: add --data FILE --images DIR."""

_base_ = ["../_base_/reinforce.py"]

dataset = dict(type="Custom")
prerequisites = dict(
    policy=dict(config="a2c/custom_xe"), reward=dict(model=dict(dim=256)), value=dict(model=dict(dim=128))
)
rewards = [dict(type="CosineReward", network="@reward"), dict(type="CiderReward")]
loss = dict(
    reward=dict(_delete_=True, type="WeightedSum", rewards="${rewards}", weights=[0.1, 1.0]),
    gae_lambda=1.0,
    center=True,
    xe_weight=0.0,
    temperature=0.5,
    max_length=None,  # As long as the training captions need.
)
search = dict(length_penalty=0.5, max_length=None)

val_dataloader = dict(batch_size=100)
optim_wrapper = dict(optimizer=dict(lr=2e-4))
train_cfg = dict(max_epochs=2)
