"""A packed decoder computes on real tokens only. This module has its base class and its attention layers.

Teacher forcing and stepping are one computation, so that they cannot drift apart.
"""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.decoders.base import Decoder, State
from modcap.models.layers import (
    FeedForward,
    Layers,
    attend,
    attention_weights,
    check_heads,
    merge_heads,
    sinusoids,
    split_heads,
)
from modcap.structures import Visual

KeysValues = tuple[Tensor, Tensor]  # Each (rows, heads, length, dim / heads).
Past = tuple[list[KeysValues], Tensor]  # Each layer's keys and values, and each row's count of words, (rows, 1).


class Packing(NamedTuple):
    """A packing moves between ``(rows, length, ...)`` and a flat list of the tokens that are not padding.

    Linear layers, which are most of the arithmetic, run on the list. Only attention needs the rows.
    """

    rows: int
    length: int
    places: Tensor | None = None  # Into rows * length; None when there is no padding.

    @classmethod
    def of(cls, keep: Tensor, count: int | None = None) -> "Packing":
        """Pack the tokens where ``keep`` is ``True``. Without their ``count``, the host waits for the device."""
        flat = keep.flatten()
        places = flat.nonzero()[:, 0] if count is None else flat.int().argsort(descending=True, stable=True)[:count]
        return cls(keep.shape[0], keep.shape[1], places)

    def pack(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)

    def unpack(self, x: Tensor) -> Tensor:
        if self.places is not None:
            x = x.new_zeros(self.rows * self.length, x.shape[-1]).index_copy_(0, self.places, x)
        return x.unflatten(0, (self.rows, self.length))

    def add_positions(self, words: Tensor, first: Tensor) -> Tensor:
        """Add its place in the caption to each packed word. Rows begin at ``first``, ``(rows, 1)``."""
        places = self.pack(first + torch.arange(self.length, device=first.device))
        return words + sinusoids(places, words.shape[-1])


class MaskMHA(nn.Module):
    """Each word attends to itself, to earlier words and to whatever ``past`` began with."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        self.num_heads = num_heads
        self.qkv = Linear(dim, 3 * dim)
        self.out = Linear(dim, dim)

    def begin(self, prefix: Tensor) -> KeysValues:
        """Give the past before any word: keys and values of ``prefix``, ``(rows, length >= 0, dim)``."""
        _, key, value = self._heads(self.qkv(prefix))
        return key, value

    def forward(self, words: Tensor, packing: Packing, past: KeysValues) -> tuple[Tensor, KeysValues]:
        """``words`` and the result are packed, ``(tokens, dim)``. Also gives ``past`` with the words added."""
        query, key, value = self._heads(packing.unpack(self.qkv(words)))
        key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
        visible = None
        if packing.length > 1:
            visible = key.new_ones(packing.length, key.shape[2], dtype=torch.bool).tril(past[0].shape[2])
        attended = attend(query, key, value, visible)
        return self.out(packing.pack(merge_heads(attended))), (key, value)

    def _heads(self, qkv: Tensor) -> list[Tensor]:
        return [split_heads(part, self.num_heads) for part in qkv.chunk(3, dim=-1)]


class CausalTransformer(nn.Module):
    """A Transformer encoder over words in which none sees a later one, as it would be the answer."""

    def __init__(self, dim: int, num_layers: int, num_heads: int, ff_ratio: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(num_layers))
        self.attentions = Layers(MaskMHA(dim, num_heads) for _ in range(num_layers))
        self.feed_forwards = nn.ModuleList(FeedForward(dim, ff_ratio, dropout) for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(dim)

    def begin(self, rows: int) -> Past:
        """Give the past before any word."""
        nothing = self.norm.weight.new_zeros(rows, 0, len(self.norm.weight))
        return [layer.begin(nothing) for layer in self.attentions], nothing.new_zeros(rows, 1, dtype=torch.long)

    def forward(self, words: Tensor, packing: Packing, past: Past) -> tuple[Tensor, Past]:
        """``words`` and the result are packed, ``(tokens, dim)``."""
        caches, position = past
        x, updated = packing.add_positions(words, position), []
        layers = zip(self.norms, self.attentions, self.feed_forwards, caches, strict=True)
        for norm, attention, feed_forward, cache in layers:
            attended, cache = attention(norm(x), packing, cache)
            x = x + self.dropout(attended)
            x = x + feed_forward(x)
            updated.append(cache)
        return self.norm(x), (updated, position + packing.length)


class CrossMHA(nn.Module):
    """Words attend to the image (PCSFTr, eq. 17 to 19). An image's rows share its keys and values."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        self.num_heads = num_heads
        self.query = Linear(dim, dim)
        self.key_value = Linear(dim, 2 * dim)
        self.out = Linear(dim, dim)

    def remember(self, features: Tensor) -> KeysValues:
        """Compute the keys and values of ``features``, ``(images, positions, dim)``."""
        key, value = self.key_value(features).chunk(2, dim=-1)
        # Every step reads them, which is faster with each head's in one piece.
        return split_heads(key, self.num_heads).contiguous(), split_heads(value, self.num_heads).contiguous()

    def forward(
        self, words: Tensor, packing: Packing, image: KeysValues, mask: Tensor | None, maps: list[Tensor] | None = None
    ) -> Tensor:
        """``words`` and the result are packed. ``mask`` is ``(images, positions)``, ``True`` where real.

        ``maps``, if given, gains the heads' mean attention, ``(rows, length, positions)``.
        """
        # All of an image's words are one sequence of queries.
        query = packing.unpack(self.query(words)).view(len(image[0]), -1, words.shape[-1])
        query = split_heads(query, self.num_heads)
        visible = None if mask is None else mask[:, None, None]
        if maps is not None:
            maps.append(attention_weights(query, image[0], visible).reshape(packing.rows, packing.length, -1))
        attended = merge_heads(attend(query, *image, visible))
        return self.out(packing.pack(attended.reshape(packing.rows, packing.length, -1)))


class PackedDecoder(Decoder):
    """A decoder that reads any number of tokens from a state, and spends nothing on padding."""

    @abstractmethod
    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        """Give packed logits ``(tokens, vocabulary)`` for ``tokens``, ``(rows, length)``, and the state after them.

        ``maps``, if given, gains the weights of each attention to the image, ``(rows, length, positions)``.
        """

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self._teacher_forced(visual, tokens, Packing(*tokens.shape)).unflatten(0, tokens.shape)

    def logits_at(self, visual: Visual, tokens: Tensor, keep: Tensor) -> Tensor:
        return self._teacher_forced(visual, tokens, Packing.of(keep))

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        return self.read(state, token[:, None], Packing(len(token), 1))

    def attention_maps(self, visual: Visual, tokens: Tensor) -> list[Tensor]:
        """Give the weights of each attention to the image, in the order of their use."""
        maps: list[Tensor] = []
        self._teacher_forced(visual, tokens, Packing(*tokens.shape), maps)
        return maps

    def _teacher_forced(
        self, visual: Visual, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> Tensor:
        return self.read(self.start(visual).repeat(len(tokens) // visual.images), tokens, packing, maps)[0]
