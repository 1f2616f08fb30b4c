"""Tuning a backbone on scene classification."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.data.augmentation import build_augmentation
from modcap.data.batches import Batches
from modcap.data.records import Record, Splits
from modcap.devices import Compute
from modcap.downloads import Resource
from modcap.engine.tasks.base import Task
from modcap.errors import DataError, some
from modcap.models.build import build_model
from modcap.models.scene import SceneClassifier
from modcap.structures import Batch


class SceneTask(Task):
    defaults: ClassVar = {"augmentation": [], "label_smoothing": 0.0}
    best_by = "accuracy"
    model: SceneClassifier

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        if unlabelled := [record.image.name for record in splits["train"] if record.scene is None]:
            raise DataError(
                f"the scene stage needs each training image's scene, and {some(unlabelled, 3)} have none. "
                "To use the pretrained backbone as it is, pass --cfg-options init_from.backbone=None."
            )
        scenes = [str(record.scene) for record in splits["train"]]
        classes = sorted(set(scenes))
        self.labels = torch.tensor([classes.index(scene) for scene in scenes], device=compute.device)
        self.stored = {"model": config["model"] | {"classes": classes}}
        self.model = build_model(self.stored["model"])
        self.model.backbone.load_pretrained()

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        build_augmentation(config["augmentation"])
        return build_model(config["model"], classes=["scene"]).backbone.downloads()

    def batches(self, split: str) -> Batches:
        return Batches(self.splits[split], read=self.reader(self.model.backbone, split))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.model(batch.pixels), self.labels[batch.indices]
        return {"loss_scene": F.cross_entropy(logits, labels, label_smoothing=self.config["label_smoothing"])}

    def predict(self, batch: Batch) -> list[str]:
        return [self.model.classes[number] for number in self.model(batch.pixels).argmax(dim=1).tolist()]

    def score(self, results: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        right = sum(scene == str(record.scene) for scene, record in zip(results, records, strict=True))
        return {"accuracy": right / len(records)}
