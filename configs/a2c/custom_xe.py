"""The A2C paper's decoder on a ResNet-50 grid of your own images, with cross-entropy alone."""

_base_ = ["flickr8k_xe.py"]

dataset = dict(type="Custom")
model = dict(regions=None)
vocabulary = dict(type="Subwords", min_count=1)
search = dict(max_length=None)  # As long as the training captions need.

train_dataloader = dict(batch_size=16)
train_cfg = dict(max_epochs=15)
