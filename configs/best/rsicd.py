"""Our best single model on RSICD."""

_base_ = ["ucm.py"]

dataset = dict(type="RSICD", hold_out=True)
train_cfg = dict(max_epochs=8)
