"""The fast PCSFTr on UCM-Captions, then self-critical training with CIDEr-D."""

_base_ = ["a2c.py"]
loss = dict(_delete_=True, type="SelfCritical", reward=dict(type="CiderReward"), max_length=30)
