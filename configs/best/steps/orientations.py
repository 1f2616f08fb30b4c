"""The model of consensus.py, trained on the features of all eight flips and turns."""

_base_ = ["consensus.py"]
augmentation = [dict(type="RandomOrientation")]
