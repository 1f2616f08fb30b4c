"""The `general` model as it is, scored on Flickr8k or on your own captions: add --data FILE --images DIR.

`modcap caption general` takes its model, precision and search from this file.
"""

_base_ = ["published.py"]

precision = "auto"
model = dict(backbone=dict(int8_image_size=384))
