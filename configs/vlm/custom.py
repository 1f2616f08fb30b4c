"""SmolVLM tuned with LoRA on your own photographs: add --data FILE --images DIR."""

_base_ = ["../_base_/vlm.py"]

dataset = dict(type="Custom")
lora = dict(rank=16)
search = dict(type="BeamSearch", beam_size=3, length_penalty=0.7, no_repeat_ngram=3)

# A GPU's batch grows with the data: 2 up to 239 training images, and 16 from 1,280.
train_dataloader = dict(batch_size=dict(cpu=2, gpu=16))
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=3e-4, weight_decay=0.0, fused=True), clip_grad=dict(max_norm=1.0))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=5),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
# Whole epochs until there have been this many updates: ten for 16 training images, two for 80, and one from 160.
train_cfg = dict(min_updates=80)
