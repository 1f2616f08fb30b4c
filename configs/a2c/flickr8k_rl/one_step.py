"""A2C on Flickr8k with the paper's one-step TD error as the advantage, held back by more cross-entropy."""

_base_ = ["../flickr8k.py"]
loss = dict(gae_lambda=0.0, center=False, xe_weight=0.5)
