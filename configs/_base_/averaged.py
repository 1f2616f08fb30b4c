"""Validate and keep the weights' running mean, whose scores swing less from epoch to epoch."""

# This kind of mean forgets the first, random weights even in a short run.
custom_hooks = [dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=0.003, gamma=3)]
