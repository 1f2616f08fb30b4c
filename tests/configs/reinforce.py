"""A2C on the tiny PCSFTr. An epoch's 7 batches end in the middle of an accumulation."""

_base_ = ["modcap::demo/a2c.py"]

dataset = dict(num_images=61, size=64)
prerequisites = dict(
    policy=dict(config="pcsftr.py"),
    reward=dict(model=dict(dim=16), train_cfg=dict(max_epochs=2)),
    value=dict(model=dict(dim=16)),
)
loss = dict(samples=2, max_length=10, entropy_weight=0.01)
train_dataloader = dict(batch_size=8)
optim_wrapper = dict(accumulative_counts=2, optimizer=dict(lr=1e-3))
train_cfg = dict(max_epochs=2)
