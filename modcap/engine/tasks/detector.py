"""This task trains an mmdet detector on a dataset's boxes, or on those that another detector finds."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, remove_small_boxes

from modcap.data.batches import Batches
from modcap.data.features import stored_features
from modcap.data.records import Box, Record, Splits
from modcap.downloads.resources import Resource
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError, DataError, summarize
from modcap.models.backbones.base import Backbone
from modcap.models.backbones.mmdet import Detector, image_sizes
from modcap.models.folder import build_model
from modcap.models.pretrained import load_published
from modcap.registry import BACKBONES, MODELS, TASKS, Inner
from modcap.structures import Batch, Visual
from modcap.utils.devices import Compute

_SAME_OBJECT = 0.7  # Two of a teacher's boxes of one class are one object if their IoU is higher.
_THINNEST_BOX = 0.002  # Of the image. A box with no width would make the regression's target infinite.


@TASKS.register_module("detector")
class DetectorTask(Task):
    """Train the detector ``model.regions`` on the dataset's boxes.

    Its config may also have ``teacher``, a detector whose boxes replace the dataset's in every split; ``flip``, to
    mirror half of the training images; and ``train_sizes``, from which each batch draws its ``image_size``.
    """

    defaults: ClassVar = {"teacher": None, "flip": False, "train_sizes": []}
    part_arguments: ClassVar = {"model": Inner(MODELS), "teacher": Inner(BACKBONES)}
    revision = 1
    best_by = "F1"
    model: Detector

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        commits = self._label_by(_teacher(config)) if config["teacher"] else {}
        labels = sorted({box.label for record in self.splits["train"] for box in record.boxes})
        if not labels:
            raise DataError(
                "the detector stage needs boxes, and this dataset has none. Set `teacher`, or take published weights."
            )
        self.model = build_model(config["model"] | {"classes": labels})
        if names := list(self.model.regions.class_names):
            if unknown := [label for label in labels if label not in names]:
                raise DataError(
                    f"the data has classes that the detector lacks: {summarize(unknown)}. "
                    "Name them in model.regions.classes, or set that to []."
                )
            self.model.classes = names
        if self.model.regions.weights is None:
            _Initializer(self.model.regions.detector).init_weights()
        commits |= load_published(self.model.regions)
        self.stored = {"model": config["model"] | {"classes": self.model.classes}, "commits": commits}

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        sizes = config["train_sizes"]
        if not isinstance(sizes, list | tuple) or not all(isinstance(n, int) and n > 0 and n % 32 == 0 for n in sizes):
            raise ConfigError(f"train_sizes: expected a list of multiples of 32, not {sizes!r}.")
        files = _teacher(config).downloads() if config["teacher"] else []
        return files + build_model(config["model"] | {"classes": []}).regions.downloads()

    def _label_by(self, teacher: Backbone) -> dict[str, str]:
        """Give each record the teacher's boxes, which are stored as features are. The result is its Hub commits."""
        commits, labelled = load_published(teacher), {}
        for split, records in self.splits.items():
            store = stored_features(teacher, records, self.compute, self.rendering)
            labelled[split] = [r._replace(boxes=_objects(store[[n]], teacher)) for n, r in enumerate(records)]
        self.splits = labelled
        return commits

    def batches(self, split: str) -> Batches:
        return Batches(self.splits[split], read=self.model.regions.read, rendering=self.rendering)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.pixels is not None
        pixels, device, classes = batch.pixels, batch.pixels.device, self.model.classes
        truths = [self.splits["train"][index].boxes for index in batch.indices.tolist()]
        labels = [torch.tensor([classes.index(box.label) for box in own]).long().to(device) for own in truths]
        if self.config["flip"]:
            pixels, truths = _mirror_half(pixels, truths)
        if sizes := self.config["train_sizes"]:
            side = sizes[int(torch.randint(len(sizes), ()))]
            pixels = F.interpolate(pixels.float(), side, mode="bilinear", antialias=True)
        terms = self.model.regions.loss(pixels, [_edges(own).to(device) for own in truths], labels)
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


def _teacher(config: Mapping[str, Any]) -> Backbone:
    teacher = BACKBONES.build(config["teacher"], "teacher")
    if not teacher.class_names:
        raise ConfigError(f"teacher: {teacher.spec['type']} names no classes, so it cannot label boxes.")
    return teacher


def _objects(found: Visual, teacher: Backbone) -> tuple[Box, ...]:
    """Turn a teacher's regions in one image into a box for each object."""
    assert found.mask is not None and found.boxes is not None and found.labels is not None and found.scores is not None
    real = remove_small_boxes(found.boxes[0] * found.mask[0, :, None], _THINNEST_BOX)
    boxes, labels, scores = found.boxes[0, real], found.labels[0, real], found.scores[0, real]
    kept = batched_nms(boxes, scores, labels, _SAME_OBJECT).tolist()
    return tuple(Box(teacher.class_names[int(labels[n])], *boxes[n].tolist()) for n in kept)


def _mirror_half(pixels: Tensor, truths: list[tuple[Box, ...]]) -> tuple[Tensor, list[tuple[Box, ...]]]:
    """Mirror each image and its boxes with a chance of one in two. Its padding stays on the right."""
    pixels, truths = pixels.clone(), list(truths)
    for image, (width, _) in enumerate(image_sizes(pixels).tolist()):
        if torch.rand(()) < 0.5:
            pixels[image, ..., :width] = pixels[image, ..., :width].flip(-1)
            truths[image] = tuple(box._replace(left=1 - box.right, right=1 - box.left) for box in truths[image])
    return pixels, truths


def _edges(boxes: Sequence[Box]) -> Tensor:
    return torch.tensor([box[1:] for box in boxes]).view(-1, 4)
