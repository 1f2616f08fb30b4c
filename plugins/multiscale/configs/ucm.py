"""The fast PCSFTr on UCM-Captions, on three stages of its ResNet."""

_base_ = ["modcap::pcsftr/ucm_fast.py"]
model = dict(backbone=dict(type="MultiScale"))
published = None
