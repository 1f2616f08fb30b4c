"""PCSFTr on NWPU-Captions, with the paper's stated settings."""

_base_ = ["ucm.py"]
dataset = dict(type="NWPU")
