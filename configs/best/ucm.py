"""Our best single model on UCM-Captions: PCSFTr on frozen DINOv2, with averaged weights and consensus decoding."""

_base_ = ["steps/averaged.py"]
search = dict(_delete_=True, type="Consensus")
