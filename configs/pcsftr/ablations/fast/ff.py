"""The control of the fast ablations: FF fusion of both attentions, with the paper's beam search."""

_base_ = ["../../../_base_/pcsftr_fast.py"]
