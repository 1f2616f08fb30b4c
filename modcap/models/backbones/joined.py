"""Several grid backbones as one."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from modcap.downloads.resources import Resource
from modcap.errors import ConfigError
from modcap.models.backbones.base import Backbone
from modcap.registry import BACKBONES, Inner
from modcap.structures import Visual


@BACKBONES.register_module()
class Joined(Backbone):
    """The channels of several backbones' grids, side by side.

    Args:
        backbones: They take images of one size, and give grids of one size.
    """

    part_arguments: ClassVar = {"backbones": Inner(BACKBONES)}

    def __init__(self, backbones: Sequence[Backbone]) -> None:
        super().__init__()
        if not isinstance(backbones, list | tuple) or len({part.image_size for part in backbones}) != 1:
            raise ValueError("expected a list of backbones that have one image_size.")
        if any(type(part).read is not Backbone.read for part in backbones):
            raise ValueError("a backbone that reads images in a way of its own cannot be joined to another.")
        self.backbones: Any = nn.ModuleList(backbones)
        self.dim, self.image_size = sum(part.dim for part in backbones), backbones[0].image_size

    def downloads(self) -> list[Resource]:
        return [file for part in self.backbones for file in part.downloads()]

    def load_pretrained(self) -> None:
        for part in self.backbones:
            part.load_pretrained()

    def portable_spec(self) -> dict[str, Any]:
        return super().portable_spec() | {"backbones": [part.portable_spec() for part in self.backbones]}

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        seen = [part(pixels) for part in self.backbones]
        if len(sizes := {(each.height, each.width) for each in seen}) != 1:
            raise ConfigError(f"the joined backbones must give grids of one size, not {sorted(sizes)}.")
        return seen[0]._replace(grid=torch.cat([each.grid for each in seen], dim=2))
