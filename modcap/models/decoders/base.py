"""The decoder contract, which is all that searches and objectives know of a model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modcap.structures import Visual, map_tensors


class State(NamedTuple):
    """What a decoder remembers between steps, as tensors in nested tuples or lists.

    Attributes:
        shared: Tensors with one entry per image, which all its rows read.
        own: Tensors with one entry per row. A row is a caption, a beam or a sample.
    """

    shared: Any
    own: Any

    def select(self, rows: Tensor, images: Tensor | None = None) -> "State":
        """Reorder, repeat or drop rows; to drop whole images, also name the ``images`` that stay."""
        shared = self.shared if images is None else map_tensors(lambda x: x[images], self.shared)
        return State(shared, map_tensors(lambda x: x.index_select(0, rows), self.own))

    def repeat(self, times: int) -> "State":
        """Turn each row into ``times`` neighbouring rows."""
        return State(self.shared, map_tensors(lambda x: x.repeat_interleave(times, dim=0), self.own))


class Decoder(nn.Module, ABC):
    """Base of the decoders. A subclass needs only ``forward``; the other methods are there to be made faster.

    Rows are image-major, and every image has as many: with 3 rows each, rows 0 to 2 belong to image 0.
    """

    @abstractmethod
    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        """Give the logits ``(rows, length, vocabulary)`` of the word after each of ``tokens``, ``(rows, length)``."""

    def logits_at(self, visual: Visual, tokens: Tensor, keep: Tensor) -> Tensor:
        """Give ``forward(visual, tokens)[keep]``, where ``keep`` is ``True`` on a prefix of each row."""
        return self(visual, tokens)[keep]

    def start(self, visual: Visual) -> State:
        """Give the state before the start token, with one row per image."""
        return State(visual, torch.empty(visual.images, 0, dtype=torch.long, device=visual.device))

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        """Read one ``token`` per row; give the next word's logits ``(rows, vocabulary)`` and the new state."""
        tokens = torch.cat([state.own, token[:, None]], dim=1)
        return self(state.shared, tokens)[:, -1], State(state.shared, tokens)

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor | None:
        """Give where the decoder looks after each token, ``(rows, length, grid positions + regions)``, if it can."""
        return None


def all_features(visual: Visual) -> tuple[Tensor, Tensor | None]:
    """Join the grid and then the regions into one sequence. Give its mask too, or ``None`` if there is only a grid."""
    if visual.regions is None or visual.mask is None:
        assert visual.grid is not None
        return visual.grid, None
    if visual.grid is None:
        return visual.regions, visual.mask
    mask = torch.cat([visual.mask.new_ones(visual.grid.shape[:2]), visual.mask], dim=1)
    return torch.cat([visual.grid, visual.regions], dim=1), mask


def with_features(visual: Visual, features: Tensor) -> Visual:
    """Copy ``visual`` with a new grid and new regions, from one sequence in the order of ``all_features``."""
    cells = 0 if visual.grid is None else visual.grid.shape[1]
    return visual._replace(
        grid=None if visual.grid is None else features[:, :cells],
        regions=None if visual.regions is None else features[:, cells:],
    )
