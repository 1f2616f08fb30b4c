"""The fast PCSFTr on RSICD: smaller images, half the width and a short schedule."""

_base_ = ["../_base_/pcsftr_fast.py"]
dataset = dict(type="RSICD", hold_out=True)
