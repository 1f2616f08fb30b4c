"""PCSFTr on your own views from above: add --data FILE --images DIR."""

_base_ = ["../_base_/pcsftr.py", "../_base_/cosine.py"]

dataset = dict(type="Custom")
model = dict(dim=256, backbone=dict(frozen_stages=3))
vocabulary = dict(type="Subwords")
search = dict(_delete_=True, type="Consensus")

train_dataloader = dict(batch_size=8)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=20)
# Validate and keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
