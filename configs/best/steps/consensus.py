"""PCSFTr on DINOv2 with averaged weights, and consensus decoding."""

_base_ = ["averaged.py"]
search = dict(_delete_=True, type="Consensus")
