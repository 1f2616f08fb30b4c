"""This task tunes a backbone on scene classification."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.data.augmentation import build_augmentation
from modcap.data.batches import Batches
from modcap.data.records import Record, Splits
from modcap.downloads.resources import Resource
from modcap.engine.tasks.base import Task
from modcap.errors import DataError
from modcap.models.folder import build_model
from modcap.models.pretrained import load_published
from modcap.models.scene import SceneClassifier
from modcap.registry import TASKS
from modcap.structures import Batch
from modcap.utils.devices import Compute


def has_scenes(splits: Splits) -> bool:
    """Tell whether the training images have two scene labels or more, and some validation image has a label."""
    scenes = {split: {record.scene for record in records} - {None} for split, records in splits.items()}
    return len(scenes["train"]) > 1 and bool(scenes["val"])


@TASKS.register_module("scene")
class SceneTask(Task):
    """Tune a backbone to tell the training images' scenes apart."""

    defaults: ClassVar = {"augmentation": [], "label_smoothing": 0.0}
    best_by = "accuracy"
    model: SceneClassifier

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        if not has_scenes(splits):
            raise DataError(
                "the scene stage needs training images of two scenes or more, and validation images with scenes."
            )
        labelled = {split: [record for record in own if record.scene is not None] for split, own in splits.items()}
        super().__init__(config, labelled, compute)
        scenes = [str(record.scene) for record in labelled["train"]]
        classes = sorted(set(scenes))
        self.labels = torch.tensor([classes.index(scene) for scene in scenes], device=compute.device)
        self.stored = {"model": config["model"] | {"classes": classes}}
        self.model = build_model(self.stored["model"])
        self.stored["commits"] = load_published(self.model.backbone)

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        build_augmentation(config["augmentation"])
        return build_model(config["model"] | {"classes": ["scene"]}).backbone.downloads()

    def batches(self, split: str) -> Batches:
        return Batches(self.splits[split], read=self.reader(self.model.backbone, split), rendering=self.rendering)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self.model(batch.pixels), self.labels[batch.indices]
        return {"loss_scene": F.cross_entropy(logits, labels, label_smoothing=self.config["label_smoothing"])}

    def predict(self, batch: Batch) -> list[str]:
        return [self.model.classes[number] for number in self.model(batch.pixels).argmax(dim=1).tolist()]

    def score(self, results: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        right = sum(scene == str(record.scene) for scene, record in zip(results, records, strict=True))
        return {"accuracy": right / len(records)}
