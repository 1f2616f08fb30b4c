"""Its scene stage."""

task = "scene"
model = dict(type="SceneClassifier")
train_dataloader = dict(batch_size=4)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-2))
train_cfg = dict(max_epochs=10, val_interval=10)
