"""Augmentation makes random changes to the input of a backbone that is being trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modcap.errors import ConfigError, suggest
from modcap.utils.arguments import construct

ORIENTATIONS = 8


def oriented(image: Tensor, orientation: int) -> Tensor:
    """Flip and turn ``(..., height, width)`` into one of its eight orientations. Number 0 leaves it as it is."""
    mirror, turns = divmod(orientation, 4)
    return torch.rot90(image.flip(-1) if mirror else image, turns, (-2, -1))


class RandomOrientation(nn.Module):
    """Picks one of the eight flips and quarter turns, all of which suit a view from above."""

    def forward(self, image: Tensor) -> Tensor:
        return oriented(image, int(torch.randint(ORIENTATIONS, ())))


def build_augmentation(specs: Sequence[Mapping[str, Any]]) -> nn.Sequential:
    """Chain transforms by name: those of ``torchvision.transforms.v2``, and ``RandomOrientation``."""
    from torchvision.transforms import v2  # It imports torch's compiler, which captioning does without.

    known = {name: value for name, value in vars(v2).items() if isinstance(value, type)}
    known["RandomOrientation"] = RandomOrientation
    chain = nn.Sequential()
    for spec in specs:
        arguments = dict(spec)
        name = arguments.pop("type", "")
        if name not in known:
            raise ConfigError(f'augmentation: there is no transform "{name}". {suggest(name, known)}')
        chain.append(construct(known[name], arguments, "augmentation"))
    return chain
