"""Prompt tuning on your own photographs, with the model left as it is: add --data FILE --images DIR."""

_base_ = ["custom.py"]

precision = "auto"
lora = None
prompt_tuning = True
model = dict(backbone=dict(int8_image_size=384), decoder=dict(learned_tokens=18))
optim_wrapper = dict(optimizer=dict(lr=0.03))
