"""A backbone for small objects, which a ResNet's last stage has mostly forgotten."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.models import Timm, normalize
from modcap.registry import BACKBONES
from modcap.structures import Visual


@BACKBONES.register_module()
class MultiScale(Timm):
    """Several stages of a timm network, brought to one grid and joined along their channels.

    The fusion has no weights, so the backbone can be tuned on scenes and frozen like any other.

    Args:
        stages: Which of the network's feature maps to join; -1 is the last and coarsest.
        stride: Pixels per cell of the grid. Finer maps keep each cell's maximum, and coarser ones are repeated.
    """

    def __init__(self, name: str, stages: Sequence[int] = (-3, -2, -1), stride: int = 16, **options: Any) -> None:
        super().__init__(name, **options)
        maps = self.network.feature_info
        if not stages or not all(-len(maps) <= stage < len(maps) for stage in stages) or stride < 1:
            raise ValueError(f"expected a positive stride, and stages among the {len(maps)} of {name}.")
        self.stages, self.stride = sorted({stage % len(maps) for stage in stages}), stride
        self.dim = sum(maps[stage]["num_chs"] for stage in self.stages)

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        inputs = normalize(pixels, self.published.mean, self.published.std)
        height, width = (max(1, side // self.stride) for side in pixels.shape[2:])
        grids = []
        for features in self.network.forward_intermediates(inputs, indices=self.stages, intermediates_only=True):
            grid = F.adaptive_max_pool2d(features, (height, width)).flatten(2).mT
            grids.append(F.layer_norm(grid, grid.shape[2:]))  # Stages differ widely in scale.
        return Visual(torch.cat(grids, dim=-1), height, width)
