"""The best recipe for UCM-Captions, on RSICD."""

_base_ = ["ucm.py"]

dataset = dict(type="RSICD", hold_out=True)
train_cfg = dict(max_epochs=8)
