"""The fast PCSFTr on UCM-Captions, then A2C with the cosine reward and CIDEr-D."""

_base_ = ["../../_base_/reinforce.py"]

dataset = dict(type="UCM")
prerequisites = dict(
    policy=dict(config="pcsftr/ablations/fast/ff"), reward=dict(model=dict(dim=128)), value=dict(model=dict(dim=128))
)
rewards = [dict(type="CosineReward", network="@reward"), dict(type="CiderReward")]
loss = dict(
    reward=dict(_delete_=True, type="WeightedSum", rewards="${rewards}", weights=[0.5, 1.0]),
    gae_lambda=1.0,
    center=True,
    max_length=30,
)
search = dict(max_length=None)

train_dataloader = dict(batch_size=16)
train_cfg = dict(max_epochs=3)
