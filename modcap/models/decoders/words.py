"""Causal self-attention over words, computed on real tokens only."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.layers import check_heads, merge_heads, split_heads

KeysValues = tuple[Tensor, Tensor]  # Each (rows, heads, length, dim / heads).


class Packing(NamedTuple):
    """Moves between ``(rows, length, ...)`` and a flat list of the tokens that are not padding.

    Linear layers, which are most of the arithmetic, run on the list. Only attention needs the rows.
    """

    rows: int
    length: int
    places: Tensor | None = None  # Into rows * length; None when there is no padding.

    @classmethod
    def of(cls, keep: Tensor) -> "Packing":
        return cls(keep.shape[0], keep.shape[1], keep.flatten().nonzero()[:, 0])

    def pack(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)

    def unpack(self, x: Tensor) -> Tensor:
        if self.places is not None:
            x = x.new_zeros(self.rows * self.length, x.shape[-1]).index_copy_(0, self.places, x)
        return x.unflatten(0, (self.rows, self.length))


class MaskMHA(nn.Module):
    """Each word attends to itself, to earlier words and to whatever ``past`` began with."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        self.num_heads = num_heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def begin(self, prefix: Tensor) -> KeysValues:
        """The past before any word: keys and values of ``prefix``, ``(rows, length >= 0, dim)``."""
        _, key, value = self._heads(self.qkv(prefix))
        return key, value

    def forward(self, words: Tensor, packing: Packing, past: KeysValues) -> tuple[Tensor, KeysValues]:
        """``words`` and the result are packed, ``(tokens, dim)``. Also gives ``past`` with the words added."""
        query, key, value = self._heads(packing.unpack(self.qkv(words)))
        key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
        visible = None
        if packing.length > 1:
            visible = key.new_ones(packing.length, key.shape[2], dtype=torch.bool).tril(past[0].shape[2])
        attended = F.scaled_dot_product_attention(query, key, value, visible)
        return self.out(packing.pack(merge_heads(attended))), (key, value)

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        return [split_heads(part, self.num_heads) for part in qkv.chunk(3, dim=-1)]
