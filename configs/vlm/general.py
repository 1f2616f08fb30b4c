"""The `general` model as it is, scored on Flickr8k or on your own captions: add --data FILE --images DIR.

`modcap caption general` takes its model, precision and search from this file.
"""

_base_ = ["published.py"]

precision = "auto"
model = dict(backbone=dict(int8_image_size=384), decoder=dict(learned_prompt="general"))
# The learned prompt's likeliest captions are short and vague. Longer ones fit the image better, up to this length.
search = dict(length_penalty=1.0, min_length=9)
