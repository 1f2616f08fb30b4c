"""SmolVLM tuned with LoRA on Flickr8k."""

_base_ = ["custom.py"]

dataset = dict(type="Flickr8k")
