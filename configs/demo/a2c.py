"""Every stage of the A2C captioner on generated scenes. It needs the det extra, and no download."""

_base_ = ["../_base_/reinforce.py"]

dataset = dict(type="GeneratedScenes")
prerequisites = dict(
    policy=dict(config="demo/a2c_xe"),
    reward=dict(model=dict(dim=64, dropout=0.0), train_dataloader=dict(batch_size=32)),
    value=dict(model=dict(dim=64)),
)
loss = dict(xe_weight=0.5)
metrics = ["BLEU", "ROUGE_L", "CIDEr"]

train_dataloader = dict(batch_size=16)
train_cfg = dict(max_epochs=3)
