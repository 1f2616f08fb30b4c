"""The instant model on your own images, where captions repeat: add --data FILE --images DIR."""

_base_ = ["ucm.py"]

dataset = dict(type="Custom")
published = None
