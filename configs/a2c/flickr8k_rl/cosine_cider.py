"""A2C on Flickr8k with the cosine reward and CIDEr-D together."""

_base_ = ["../flickr8k.py"]
rewards = [dict(type="CosineReward", network="@reward"), dict(type="CiderReward")]
loss = dict(
    reward=dict(_delete_=True, type="WeightedSum", rewards="${rewards}", weights=[0.1, 1.0]),
    xe_weight=0.0,
)
