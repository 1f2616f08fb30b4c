"""Prerequisite: the value network, fitted to ``reward`` on the true captions."""

task = "value"
model = dict(type="ValueNetwork", dim=512)

optim_wrapper = dict(optimizer=dict(type="Adam", lr=5e-4, fused=True))
train_cfg = dict(max_epochs=1)
