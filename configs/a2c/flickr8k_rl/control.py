"""The control for Flickr8k's RL runs: as many more updates, of cross-entropy."""

_base_ = ["../flickr8k.py"]
loss = dict(_delete_=True, type="CrossEntropy")
