"""PCSFTr on UCM-Captions in a few minutes: a smaller model, with averaged weights and consensus decoding."""

_base_ = ["../_base_/pcsftr_fast.py"]

search = dict(_delete_=True, type="Consensus", candidates=32)
# Only the last epoch is validated, as the validation images can prefer a half-trained one by chance.
train_cfg = dict(val_interval=1000)
# Keep the weights' running mean. This kind forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
