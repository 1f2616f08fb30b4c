"""What region backbones share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modcap.structures import Visual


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
