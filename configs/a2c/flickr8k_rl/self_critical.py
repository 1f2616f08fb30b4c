"""Self-critical training on Flickr8k with CIDEr-D."""

_base_ = ["../flickr8k.py"]
loss = dict(_delete_=True, type="SelfCritical", reward=dict(type="CiderReward"), temperature=0.5, max_length=16)
