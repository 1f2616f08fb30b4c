"""Cross-entropy, then A2C, on your own photographs: add --data FILE --images DIR."""

_base_ = ["flickr8k_rl/cosine_cider.py"]

dataset = dict(type="Custom")
prerequisites = dict(policy=dict(config="a2c/custom_xe"))
# As long as the training captions need.
loss = dict(max_length=None)
search = dict(max_length=None)
