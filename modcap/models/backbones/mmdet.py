"""An mmdet two-stage detector, as a backbone of regions and as a model that a stage trains."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor, nn

from modcap.config.load import read_config
from modcap.data.images.picture import Picture, resize_longest
from modcap.downloads.resources import Resource, local_file
from modcap.errors import DataError, suggest, summarize
from modcap.models.backbones.base import Backbone, Detections, channels_first, pad_detections
from modcap.models.backbones.mmdet_bridge import build_detector, mmdet_configs, published_checkpoint, read_checkpoint
from modcap.registry import BACKBONES, MODELS, Inner
from modcap.structures import Visual

# Region features are read through a hook on the classifier, which another thread's images must not reach.
_ONE_THREAD = threading.Lock()


@BACKBONES.register_module()
class MMDetRegions(Backbone):
    """Boxes, labels, scores and RoI features from a Faster, Mask or Cascade R-CNN of mmdet.

    A region's feature is what the detector's last classifier reads for that box.

    Args:
        config: One of mmdet's configs by its name, a config file, or ``dict(model=...)``.
        weights: ``"pretrained"`` for mmdet's published checkpoint, a file, or ``None`` for random weights.
        image_size: The longer side of the input, a multiple of 32. Images keep their shape, and are padded.
        max_regions: The most confident detections are kept, up to this many.
        min_score: Less confident detections are dropped.
    """

    def __init__(
        self,
        config: str | dict[str, Any] = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        weights: str | None = "pretrained",
        image_size: int = 1024,
        max_regions: int = 36,
        min_score: float = 0.05,
    ) -> None:
        super().__init__()
        if image_size < 32 or image_size % 32 or max_regions < 1:
            raise ValueError("image_size must be a multiple of 32, and max_regions at least 1.")
        self.config, self.weights = config, weights
        self.image_size, self.max_regions, self.min_score = image_size, max_regions, min_score
        self.architecture = (_read_config(config) if isinstance(config, str) else config).get("model", {})
        if not {"rpn_head", "roi_head"} <= set(self.architecture):
            raise ValueError("the detector must have two stages: a model with an rpn_head and a roi_head.")
        self.detector = build_detector(self.architecture)
        self.dim = self._box_head().fc_cls.in_features
        self.num_classes = self._box_head().num_classes

    @classmethod
    def check_stored(cls, spec: dict[str, Any]) -> None:
        if not isinstance(spec.get("config"), dict):
            raise ValueError("the detector must be written out in full: a config file would be run as a program.")

    def portable_spec(self) -> dict[str, Any]:
        return super().portable_spec() | {"config": {"model": self.architecture}}

    def downloads(self) -> list[Resource]:
        if self.weights == "pretrained":
            return [published_checkpoint(self.config)]
        return [local_file(self.weights)] if self.weights else []

    def load_pretrained(self) -> None:
        for resource in self.downloads():
            weights = read_checkpoint(file := resource.fetch())
            try:
                missing = self.detector.load_state_dict(weights, strict=False).missing_keys
            except RuntimeError as error:
                raise DataError(f"{file} does not fit the detector: {str(error).splitlines()[1].strip()}") from error
            if missing:
                raise DataError(f"{file} does not fit the detector: it lacks {summarize(missing, 3)}.")

    def read(self, picture: Picture) -> Tensor:
        """Give ``(4, image_size, image_size)``: red, green and blue, and a band that is 0 on the padding."""
        side = self.image_size
        pixels = channels_first(resize_longest(picture.rgb, side, Image.Resampling.BILINEAR).convert("RGBA"))
        return F.pad(pixels, (0, side - pixels.shape[2], 0, side - pixels.shape[1]))

    def forward(self, pixels: Tensor) -> Visual:
        # Box coordinates need all of fp32's digits.
        with _ONE_THREAD, torch.autocast(pixels.device.type, enabled=False):
            inputs, samples, extents = self._prepare(pixels)
            maps, head = self.detector.extract_feat(inputs), self.detector.roi_head
            proposals = self.detector.rpn_head.predict(maps, samples, rescale=False)
            found = head.predict_bbox(maps, [s.metainfo for s in samples], proposals, rcnn_test_cfg=head.test_cfg)
            found = [f[f.scores.argsort(descending=True)[: self.max_regions]] for f in found]
            found = [f[f.scores >= self.min_score] for f in found]
            features = self._roi_features(maps, [f.bboxes for f in found])
        images = zip(features, found, extents, strict=True)
        return pad_detections([Detections(x, f.bboxes / e, f.labels, f.scores) for x, f, e in images], self.max_regions)

    def loss(self, pixels: Tensor, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> dict[str, Any]:
        """Compute mmdet's training losses, for each image's ``boxes`` in fractions of the image."""
        with torch.autocast(pixels.device.type, enabled=False):
            inputs, samples, extents = self._prepare(pixels)
            for sample, extent, own_boxes, own_labels in zip(samples, extents, boxes, labels, strict=True):
                sample.gt_instances = InstanceData(bboxes=own_boxes * extent, labels=own_labels)
            return self.detector.loss(inputs, samples)

    def _prepare(self, pixels: Tensor) -> tuple[Tensor, list[Any], Tensor]:
        """Give the detector's input, its notes on each image, and each image's width, height, width, height."""
        from mmdet.structures import DetDataSample

        real = pixels[:, 3:] > 0
        sizes = torch.stack([real[:, 0, 0].sum(dim=1), real[:, 0, :, 0].sum(dim=1)], dim=1)
        shared = {"pad_shape": pixels.shape[2:], "batch_input_shape": pixels.shape[2:], "scale_factor": (1.0, 1.0)}
        samples = [DetDataSample(metainfo={"img_shape": (height, width), **shared}) for width, height in sizes.tolist()]
        # mmdet's preprocessor takes blue, green, red, and knows the order and scale that the weights expect.
        inputs = self.detector.data_preprocessor.to(pixels.device)({"inputs": pixels[:, :3].flip(1)})["inputs"]
        return inputs * real, samples, sizes.repeat(1, 2)

    def _box_head(self) -> Any:
        heads = self.detector.roi_head.bbox_head
        return heads[-1] if isinstance(heads, torch.nn.ModuleList) else heads

    def _roi_features(self, maps: Sequence[Tensor], boxes: list[Tensor]) -> Sequence[Tensor]:
        """Give each image's region features: what the detector's last classifier reads for its ``boxes``."""
        from mmdet.structures.bbox import bbox2roi

        head, rois = self.detector.roi_head, bbox2roi(boxes)
        seen = [rois.new_zeros(0, self.dim)]
        if len(rois):
            last_stage = [head.num_stages - 1] if hasattr(head, "num_stages") else []
            with self._box_head().fc_cls.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                head._bbox_forward(*last_stage, maps, rois)
        return seen[-1].split([len(own) for own in boxes])


def _read_config(name: str) -> dict[str, Any]:
    shipped = mmdet_configs()
    for path in (Path(name).expanduser(), shipped / name):
        if path.is_file():
            return read_config(path).values
    known = (path.relative_to(shipped).as_posix() for path in shipped.glob("*/*.py"))
    raise ValueError(f'there is no mmdet config "{name}". {suggest(name, known)}')


@MODELS.register_module()
class Detector(nn.Module):
    """An mmdet detector with the names of its classes, to train on a dataset's boxes."""

    part_arguments: ClassVar = {"regions": Inner(BACKBONES)}

    def __init__(self, regions: MMDetRegions, classes: Sequence[str]) -> None:
        super().__init__()
        if not isinstance(regions, MMDetRegions):
            raise ValueError("only MMDetRegions can be trained as a detector.")
        if len(classes) > regions.num_classes:
            raise ValueError(f"the data has {len(classes)} classes, and the detector only {regions.num_classes}.")
        self.regions, self.classes = regions, list(classes)
