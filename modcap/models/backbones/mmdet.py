"""An mmdet two-stage detector, as a backbone of regions and as a model that a stage trains."""

import copy
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor, nn

from modcap.config.load import read_config
from modcap.data.images.picture import Picture, resize_longest
from modcap.downloads.resources import HubFile, Resource, local_file
from modcap.errors import DataError, suggest, summarize
from modcap.models.backbones.base import Backbone, Detections, channels_first, pad_detections
from modcap.models.backbones.mmdet_bridge import (
    build_detector,
    dataset_classes,
    mmdet_configs,
    published_checkpoint,
    read_checkpoint,
)
from modcap.models.cpu import packed_in_use, use_fast_linear_layers, with_folded_norms
from modcap.registry import BACKBONES, MODELS, Inner
from modcap.structures import Visual

# Region features are read through a hook on the classifier, which another thread's images must not reach.
_ONE_THREAD = threading.Lock()
_FIRST_BLOCK = "layer1.0.conv1.weight"  # mmdet, timm and torchvision name a ResNet's weights alike.


@BACKBONES.register_module()
class MMDetRegions(Backbone):
    """Boxes, labels, scores and RoI features from a Faster, Mask or Cascade R-CNN of mmdet.

    A region's feature is what the detector's last classifier reads for that box.

    Args:
        config: One of mmdet's configs by its name, a config file, or ``dict(model=...)``.
        weights: ``"pretrained"`` for mmdet's published checkpoint, a file, or ``None`` for random weights.
        image_size: The most pixels on the input's longer side. Images keep their shape.
        max_regions: The most confident detections are kept, up to this many.
        min_score: Less confident detections are dropped.
        short_side: The most pixels on the shorter side. With it, each image is resized, padded and run as by mmdet's
            ``inference_detector``. Without it, every image is padded to a square, and a batch is run at once.
        classes: The name of each class, or one of mmdet's datasets such as ``CocoDataset``. By default they are
            those of the dataset in ``config``, if it has one.
        backbone_weights: With ``weights=None``, a model on the Hugging Face Hub or a file that holds the ResNet.
    """

    loading_arguments = ("weights", "backbone_weights")
    path_arguments = ("backbone_weights",)

    def __init__(
        self,
        config: str | dict[str, Any] = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        weights: str | None = "pretrained",
        image_size: int = 1024,
        max_regions: int = 36,
        min_score: float = 0.05,
        short_side: int | None = None,
        classes: Sequence[str] | str | None = None,
        backbone_weights: str | None = None,
    ) -> None:
        super().__init__()
        if min(image_size, 32 if short_side is None else short_side) < 32 or max_regions < 1:
            raise ValueError("image_size and short_side must be at least 32, and max_regions at least 1.")
        if short_side is None and image_size % 32:
            raise ValueError("image_size must be a multiple of 32, unless short_side is set.")
        if weights and backbone_weights:
            raise ValueError("backbone_weights needs weights=None, as a detector's checkpoint has its own backbone.")
        self.config, self.weights, self.backbone_weights = config, weights, backbone_weights
        self.image_size, self.short_side = image_size, short_side
        self.max_regions, self.min_score = max_regions, min_score
        settings = _read_config(config) if isinstance(config, str) else config
        self.architecture = settings.get("model", {})
        if not {"rpn_head", "roi_head"} <= set(self.architecture):
            raise ValueError("the detector must have two stages: a model with an rpn_head and a roi_head.")
        self.detector = build_detector(self.architecture)
        if short_side is not None:  # Models on squares keep their exact numbers.
            use_fast_linear_layers(self.detector)
        self.dim = self._box_head().fc_cls.in_features
        self.num_classes = self._box_head().num_classes
        dataset = {"type": classes} if classes else (settings.get("test_dataloader") or {}).get("dataset")
        names = dataset_classes(dataset or {}) if isinstance(classes, str | None) else classes
        if len(names) == self.num_classes:
            self.class_names = list(names)
        elif classes:
            raise ValueError(f"classes gives {len(names)} names, and the detector has {self.num_classes} classes.")

    @classmethod
    def check_stored(cls, spec: dict[str, Any]) -> None:
        if not isinstance(spec.get("config"), dict):
            raise ValueError("the detector must be written out in full: a config file would be run as a program.")

    def portable_spec(self) -> dict[str, Any]:
        names = {"classes": self.class_names} if self.class_names else {}
        return super().portable_spec() | {"config": {"model": self.architecture}} | names

    def downloads(self) -> list[Resource]:
        if self.backbone_weights:
            path = Path(self.backbone_weights).expanduser()
            is_file = path.exists() or path.suffix in (".safetensors", ".pth", ".pt")
            return [local_file(path) if is_file else HubFile(self.backbone_weights)]
        if self.weights == "pretrained":
            return [published_checkpoint(self.config)]
        return [local_file(self.weights)] if self.weights else []

    def load_pretrained(self) -> None:
        for resource in self.downloads():
            weights = read_checkpoint(file := resource.fetch())
            if self.backbone_weights:
                _load(self.detector.backbone, _resnet_in(weights), f"{file} does not fit the detector's backbone")
            else:
                _load(self.detector, weights, f"{file} does not fit the detector")

    def why_no_regions(self) -> str:
        own_limit = self.detector.roi_head.test_cfg.get("score_thr", 0)
        key = "min_score" if self.min_score >= own_limit else "config's test_cfg.rcnn.score_thr"
        return (
            f"No box has a score of {max(self.min_score, own_limit):g}. Lower its {key}, "
            "or give it weights that were trained on such images."
        )

    def read(self, picture: Picture) -> Tensor:
        """Give ``(4, image_size, image_size)``: red, green and blue, and a band that is 0 outside the image."""
        side = self.image_size
        if self.short_side is None:
            image = resize_longest(picture.rgb, side, Image.Resampling.BILINEAR)
        else:
            image = _resized_as_mmdet(picture.rgb, side, self.short_side)
        pixels = channels_first(image.convert("RGBA"))
        return F.pad(pixels, (0, side - pixels.shape[2], 0, side - pixels.shape[1]))

    def forward(self, pixels: Tensor) -> Visual:
        # Padding changes an image's boxes, so only squares of one size may share a pass.
        passes = [pixels] if self.short_side is None else pixels.split(1)
        with _ONE_THREAD:
            return pad_detections([found for images in passes for found in self._detect(images)], self.max_regions)

    def _detect(self, pixels: Tensor) -> list[Detections]:
        inputs, samples, extents = self._prepare(pixels)
        maps, head = self._feature_maps(inputs), self.detector.roi_head
        with _in_fp32(pixels):
            proposals = self.detector.rpn_head.predict(maps, samples, rescale=False)
            found = head.predict_bbox(maps, [s.metainfo for s in samples], proposals, rcnn_test_cfg=head.test_cfg)
            found = [f[f.scores.argsort(descending=True)[: self.max_regions]] for f in found]
            found = [f[f.scores >= self.min_score] for f in found]
            images = zip(self._roi_features(maps, [f.bboxes for f in found]), found, extents, strict=True)
        return [Detections(features, f.bboxes / extent, f.labels, f.scores) for features, f, extent in images]

    def loss(self, pixels: Tensor, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> dict[str, Any]:
        """Compute mmdet's training losses, for each image's ``boxes`` in fractions of the image."""
        inputs, samples, extents = self._prepare(pixels)
        for sample, extent, own_boxes, own_labels in zip(samples, extents, boxes, labels, strict=True):
            sample.gt_instances = InstanceData(bboxes=own_boxes * extent, labels=own_labels)
        maps = self._feature_maps(inputs)
        # mmdet's `loss` would compute the maps itself, in the precision of its heads.
        heads = copy.copy(self.detector)
        heads.extract_feat = lambda _: maps
        with _in_fp32(pixels):
            return heads.loss(inputs, samples)

    def _prepare(self, pixels: Tensor) -> tuple[Tensor, list[Any], Tensor]:
        """Give the detector's input, its notes on each image, and each image's width, height, width, height."""
        from mmdet.structures import DetDataSample

        sizes = image_sizes(pixels)
        shapes = [(height, width) for width, height in sizes.tolist()]
        # mmdet's preprocessor takes blue, green, red, and knows the order and scale that the weights expect.
        preprocess, bgr = self.detector.data_preprocessor.to(pixels.device), pixels[:, :3].flip(1)
        if self.short_side is None:
            inputs = preprocess({"inputs": bgr})["inputs"] * (pixels[:, 3:] > 0)
        else:
            images = [image[:, :height, :width] for image, (height, width) in zip(bgr, shapes, strict=True)]
            inputs = preprocess({"inputs": images})["inputs"]
        shared = {"pad_shape": inputs.shape[2:], "batch_input_shape": inputs.shape[2:], "scale_factor": (1.0, 1.0)}
        return inputs, [DetDataSample(metainfo={"img_shape": shape, **shared}) for shape in shapes], sizes.repeat(1, 2)

    def _feature_maps(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the backbone and the neck in the run's precision, and give their maps in fp32.

        A frozen ResNet on a CPU runs with its norms folded, unless its images are padded to squares.
        """
        backbone, packed = self.detector.backbone, packed_in_use()
        if packed and self.short_side is not None and type(backbone).__name__ == "ResNet" and inputs.is_cpu:
            backbone = packed.rebuilt(backbone, _folded)
        maps = backbone(inputs)
        return tuple(level.float() for level in (self.detector.neck(maps) if self.detector.with_neck else maps))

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


def image_sizes(pixels: Tensor) -> Tensor:
    """Give each image's width and height, ``(images, 2)``, in a stack of what ``MMDetRegions.read`` gives."""
    real = pixels[:, 3] > 0
    return torch.stack([real[:, 0].sum(dim=1), real[:, :, 0].sum(dim=1)], dim=1)


def _in_fp32(pixels: Tensor) -> torch.autocast:
    """Turn autocast off, as box coordinates need all of fp32's digits."""
    return torch.autocast(pixels.device.type, enabled=False)


def _resized_as_mmdet(image: Image.Image, long_side: int, short_side: int) -> Image.Image:
    """Resize as mmdet's ``Resize`` does with ``keep_ratio``, but leave a thin strip one pixel."""
    from mmcv import imresize

    scale = min(long_side / max(image.size), short_side / min(image.size))
    width, height = (max(1, int(length * scale + 0.5)) for length in image.size)
    return Image.fromarray(imresize(np.asarray(image), (width, height), backend="cv2"))


def _folded(resnet: nn.Module) -> nn.Module:
    evaluating = copy.deepcopy(resnet)
    evaluating.eval()  # mmdet's returns nothing.
    return with_folded_norms(evaluating)


def _resnet_in(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take the ResNet out of the weights of a classifier or of another detector."""
    prefix = next((name.removesuffix(_FIRST_BLOCK) for name in weights if name.endswith(_FIRST_BLOCK)), "")
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def _load(network: nn.Module, weights: dict[str, Tensor], problem: str) -> None:
    try:
        missing = network.load_state_dict(weights, strict=False).missing_keys
    except RuntimeError as error:
        raise DataError(f"{problem}: {str(error).splitlines()[1].strip()}") from error
    if missing:
        raise DataError(f"{problem}: it lacks {summarize(missing, 3)}.")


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
