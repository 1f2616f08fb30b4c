"""Attention for a ``transformers`` language model in which all of an image's captions share one prefix.

An image is one sequence: its prefix, then its captions one after another. A mask lets each caption see the prefix and
itself, and positions start again with each. The prefix is so computed, and stored, once for all of them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from modcap.models.decoders.packed import KeysValues
from modcap.models.layers import attend, attention_weights


@dataclass
class Memory:
    """What one pass through the language model reads and leaves behind, layer by layer.

    Attributes:
        earlier: For each layer, the keys and values that come before the pass's own, in one or more pieces.
        made: Gains the keys and values of the pass's own tokens, each ``(images, heads, tokens, head width)``.
        maps: If it is a list, it gains the heads' mean attention, ``(images, tokens, all keys)``.
    """

    earlier: list[list[KeysValues]] | None = None
    made: list[KeysValues] = field(default_factory=list)
    maps: list[Tensor] | None = None


def attend_with_memory(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, *, memory: Memory, **options: Any
) -> tuple[Tensor, None]:
    """Attend to ``memory`` and these keys, for ``transformers``, under the mask ``(images, 1, queries, keys)``."""
    key = key.to(value.dtype)  # Under autocast, the rotary encoding has widened the keys.
    pieces = [*(memory.earlier[len(memory.made)] if memory.earlier else []), (key, value)]
    memory.made.append((key, value))
    keys, values = (torch.cat(parts, dim=2) for parts in zip(*pieces, strict=True))
    heads_per_key = query.shape[1] // keys.shape[1]
    if memory.maps is not None:
        memory.maps.append(attention_weights(query, keys.repeat_interleave(heads_per_key, dim=1), visible))
    # The heads that share their keys ask as one, which makes fewer and larger products.
    grouped = (query * (options["scaling"] * query.shape[-1] ** 0.5)).reshape(*keys.shape[:2], -1, query.shape[-1])
    attended = attend(grouped, keys, values, visible.repeat(1, 1, heads_per_key, 1))
    return attended.reshape(query.shape).transpose(1, 2), None


class CaptionsInLine:
    """Moves between captions as rows, ``(rows, length)``, and each image's kept tokens in a line, ``(images, tokens)``.

    Attributes:
        real: ``(images, tokens)``, ``False`` where an image has fewer kept tokens than another.
        positions: ``(images, tokens)``, each token's place in its own caption.
        visible: ``(images, tokens, tokens)``, ``True`` for the earlier tokens of the same caption, and itself.
    """

    def __init__(self, keep: Tensor, images: int) -> None:
        kept = keep.reshape(images, -1)
        longest = int(kept.sum(dim=1).max())
        self._order = kept.int().argsort(dim=1, descending=True, stable=True)[:, :longest]
        self.real = kept.gather(1, self._order)
        caption, self.positions = self._order // keep.shape[1], self._order % keep.shape[1]
        same_caption = caption[:, :, None] == caption[:, None]
        self.visible = same_caption & (self.positions[:, :, None] >= self.positions[:, None])

    def line_up(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(len(self._order), -1).gather(1, self._order)


def by_image(x: Tensor, images: int) -> Tensor:
    """Regroup keys or values ``(rows, heads, length, width)`` as ``(images, heads, own rows * length, width)``."""
    return x.unflatten(0, (images, -1)).transpose(1, 2).flatten(2, 3)


def by_row(x: Tensor) -> Tensor:
    """Regroup each row's new key or value, ``(images, heads, own rows, width)``, as ``(rows, heads, 1, width)``."""
    return x.transpose(1, 2).flatten(0, 1)[:, :, None]
