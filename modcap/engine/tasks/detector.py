"""This task trains an mmdet detector on a dataset's boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModule
from torch import Tensor
from torchvision.ops import box_iou

from modcap.data.batches import Batches
from modcap.data.records import Box, Record, Splits
from modcap.downloads.resources import Resource
from modcap.engine.tasks.base import Task
from modcap.errors import DataError
from modcap.models.backbones.mmdet import Detector
from modcap.models.folder import build_model
from modcap.models.pretrained import load_published
from modcap.registry import TASKS
from modcap.structures import Batch
from modcap.utils.devices import Compute


@TASKS.register_module("detector")
class DetectorTask(Task):
    """Train the detector ``model.regions`` on the dataset's boxes."""

    best_by = "F1"
    model: Detector

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        classes = sorted({box.label for record in splits["train"] for box in record.boxes})
        if not classes:
            raise DataError("the detector stage needs boxes, and this dataset has none. Use a pretrained detector.")
        self.stored = {"model": config["model"] | {"classes": classes}}
        self.model = build_model(self.stored["model"])
        if self.model.regions.weights is None:
            _Initializer(self.model.regions.detector).init_weights()
        self.stored["commits"] = load_published(self.model.regions)

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        return build_model(config["model"] | {"classes": []}).regions.downloads()

    def batches(self, split: str) -> Batches:
        return Batches(self.splits[split], read=self.model.regions.read, rendering=self.rendering)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.pixels is not None
        device, classes = batch.pixels.device, self.model.classes
        truths = [self.splits["train"][index].boxes for index in batch.indices.tolist()]
        labels = [torch.tensor([classes.index(box.label) for box in own]).long().to(device) for own in truths]
        terms = self.model.regions.loss(batch.pixels, [_edges(own).to(device) for own in truths], labels)
        return {name: term for name, term in terms.items() if "loss" in name}

    def predict(self, batch: Batch) -> list[list[Box]]:
        found, names = self.model.regions(batch.pixels), dict(enumerate(self.model.classes))
        return [
            [Box(names.get(n, ""), *box) for n, box in zip(labels[real].tolist(), boxes[real].tolist(), strict=True)]
            for labels, boxes, real in zip(found.labels, found.boxes, found.mask, strict=True)
        ]

    def score(self, results: Sequence[list[Box]], records: Sequence[Record]) -> dict[str, float]:
        """Give recall, precision and F1. An object is found by one detection of its class, at an IoU from 0.5."""
        hits = 0
        for found, record in zip(results, records, strict=True):
            unfound = set(range(len(record.boxes)))
            for box, overlaps in zip(found, box_iou(_edges(found), _edges(record.boxes)).tolist(), strict=True):
                if fits := [n for n in unfound if record.boxes[n].label == box.label and overlaps[n] >= 0.5]:
                    unfound.remove(max(fits, key=overlaps.__getitem__))
                    hits += 1
        wanted, given = sum(len(record.boxes) for record in records), sum(map(len, results))
        recall, precision = hits / max(wanted, 1), hits / max(given, 1)
        return {"recall": recall, "precision": precision, "F1": 2 * hits / max(wanted + given, 1)}


class _Initializer(BaseModule):
    """Give a detector its first weights. As the outermost module, the detector would log every tensor."""

    def __init__(self, detector: BaseModule) -> None:
        super().__init__()
        self.detector = detector

    def _dump_init_info(self) -> None:
        pass


def _edges(boxes: Sequence[Box]) -> Tensor:
    return torch.tensor([box[1:] for box in boxes]).view(-1, 4)
