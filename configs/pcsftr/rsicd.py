"""PCSFTr on RSICD, with the paper's stated settings."""

_base_ = ["ucm.py"]
dataset = dict(type="RSICD", hold_out=True)
