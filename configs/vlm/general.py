"""The `general` model as it is, scored on Flickr8k or on your own captions: add --data FILE --images DIR.

`modcap caption general` takes its model, precision and search from this file.
"""

_base_ = ["published.py"]

precision = "auto"
model = dict(backbone=dict(int8_image_size=448), decoder=dict(learned_prompt="general"))
# The learned prompt's likeliest captions are short and vague. Longer ones fit the image better.
search = dict(min_length=8)
