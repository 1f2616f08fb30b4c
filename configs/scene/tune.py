"""Stage one of PCSFTr: tune a pretrained backbone on the training split's scenes."""

_base_ = ["../_base_/cosine.py"]

task = "scene"
dataset = dict(type="UCM")
model = dict(type="SceneClassifier", backbone=dict(type="Timm", name="resnet18.a1_in1k", image_size=224))
augmentation = [dict(type="RandomOrientation")]
label_smoothing = 0.1

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True))
train_cfg = dict(max_epochs=5)
