"""The best recipe on UCM-Captions, trained on the features of all eight flips and turns."""

_base_ = ["../ucm.py"]
augmentation = [dict(type="RandomOrientation")]
