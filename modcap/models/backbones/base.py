"""``Backbone`` is the contract of the backbones. The helpers here prepare pixels and pad regions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from modcap.data.images.picture import Picture
from modcap.models.onnx.exporter import Function, Trace
from modcap.models.pretrained import Pretrained
from modcap.structures import Visual
from modcap.utils.devices import send
from modcap.utils.files import content_digest


class Backbone(Pretrained, ABC):
    """Base of the backbones, which turn images into features. Their weights load as any ``Pretrained`` part's do.

    Attributes:
        dim: Channels of the features.
        image_size: Side of the square that ``read`` resizes an image to.
        class_names: A detector's name for each number in ``Visual.labels``, if it has names.
    """

    dim: int
    image_size: int = 224
    class_names: Sequence[str] = ()

    def read(self, picture: Picture) -> Tensor:
        """Turn a picture into its input to ``forward``: by default ``(3, image_size, image_size)`` bytes."""
        return channels_first(picture.rgb.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))

    def identify(self, image: Path) -> str:
        """Give a text for all that an image's stored features depend on besides the backbone: by default its hash."""
        return content_digest(image)

    def why_no_regions(self) -> str:
        """Give the reason and the cure, as sentences, for a detector that has found nothing in any image."""
        return "Check its weights, and the least score that it asks of a region."

    @abstractmethod
    def forward(self, pixels: Tensor) -> Visual:
        """Compute the features of a batch, which is a stack of what ``read`` gives."""


def channels_first(image: Image.Image) -> Tensor:
    """Turn a colour image into bytes ``(channels, height, width)``. torchvision can too, but is slow to import."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def normalize(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Turn bytes ``(batch, 3, height, width)`` into standardised floats, in the layout fastest for convolutions."""
    centre, spread = (send(torch.tensor(v), pixels.device).view(3, 1, 1) * 255 for v in (mean, std))
    return (pixels.contiguous(memory_format=torch.channels_last) - centre) / spread


def trace_image(function: Callable[[Tensor], Tensor], network: nn.Module, side: int, settings: Any) -> Trace:
    """Describe the graph of a ``function`` from one image's bytes to its tokens, which uses ``network``."""
    pixels = torch.zeros(1, 3, side, side, dtype=torch.uint8)
    return Trace(Function(function, network), {"pixels": pixels}, ["tokens"], {}, settings)


class Detections(NamedTuple):
    """One image's regions, best first. Boxes are in fractions of the image."""

    regions: Tensor
    boxes: Tensor
    labels: Tensor
    scores: Tensor


def pad_detections(images: Sequence[Detections], max_regions: int) -> Visual:
    """Cut or pad each image's detections to ``max_regions``."""

    def padded(values: Sequence[Tensor]) -> Tensor:
        result = values[0].new_zeros(len(values), max_regions, *values[0].shape[1:])
        for image, value in enumerate(values):
            result[image, : len(value)] = value[:max_regions]
        return result

    regions, boxes, labels, scores = map(padded, zip(*images, strict=True))
    mask = padded([torch.ones_like(image.scores, dtype=torch.bool) for image in images])
    return Visual(regions=regions, mask=mask, boxes=boxes, labels=labels, scores=scores)
