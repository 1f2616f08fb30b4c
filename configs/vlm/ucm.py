"""SmolVLM tuned with LoRA on UCM-Captions."""

_base_ = ["custom.py"]

dataset = dict(type="UCM")
