"""Encoders and decoders share these layers and attention functions."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.cpu import Linear

M = TypeVar("M", bound=nn.Module)

_FEW_QUERIES = 16
_VECTOR = 16  # The floats in one of AVX-512's registers.


def check_heads(dim: int, num_heads: int) -> None:
    if num_heads < 1 or dim % num_heads:
        raise ValueError(f"num_heads must divide the width {dim}, and {num_heads} does not.")


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """Reshape ``(batch, length, dim)`` to ``(batch, heads, length, dim / heads)``."""
    return x.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Undo ``split_heads``."""
    return x.transpose(1, 2).flatten(2)


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """Compute scaled dot-product attention. ``visible`` is ``True`` for the keys that a query may see."""
    scale, width = query.shape[-1] ** -0.5, value.shape[-1]
    if visible is None and _is_step_of_search(query):
        return ((query * scale) @ key.mT).softmax(dim=-1) @ value
    if query.is_cpu and query.shape[-1] == width < _VECTOR:
        # CMSA's heads are this narrow. Zeros change no dot product, and let the kernel use whole vectors.
        query, key, value = (F.pad(part, (0, _VECTOR - width)) for part in (query, key, value))
    return _fused_attention(query, key, value, visible, scale)[..., :width]


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    if not (query.is_cpu and query.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    # On a CPU, the bf16 kernel's backward pass takes many times as long as the fp32 one's.
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), visible, scale=scale)


def _is_step_of_search(query: Tensor) -> bool:
    """Tell whether a CPU has a few queries in fp32. The fused kernel then spends its time on setting up each head."""
    in_fp32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return query.is_cpu and in_fp32 and not torch.is_grad_enabled() and query.shape[-2] <= _FEW_QUERIES


def attention_weights(query: Tensor, key: Tensor, visible: Tensor | None = None) -> Tensor:
    """Compute the heads' mean attention ``(batch, queries, keys)``, which ``attend`` does not give."""
    scores = query @ key.mT / query.shape[-1] ** 0.5
    scores = scores if visible is None else scores.where(visible, -torch.inf)
    return scores.softmax(dim=-1).mean(dim=1)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """Give the Transformer's fixed encoding of ``positions``, with ``dim`` as a new last axis."""
    rates = 10_000 ** (-torch.arange(0, dim, 2, device=positions.device) / dim)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :dim]


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Average ``(batch, positions, dim)`` over the positions where ``mask`` is ``True``; give 0 if none is."""
    if mask is None:
        return x.mean(dim=1)
    return x.where(mask[..., None], 0).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


class Layers(nn.ModuleList, Generic[M]):
    """A list of modules of one kind, which type checkers can see into."""

    def __init__(self, modules: Iterable[M]) -> None:
        super().__init__(modules)

    def __iter__(self) -> Iterator[M]:
        return cast(Iterator[M], super().__iter__())


class FeedForward(nn.Sequential):
    """Norm, then the position-wise two-layer network. The caller adds the residual."""

    def __init__(self, dim: int, ratio: int, dropout: float) -> None:
        super().__init__(
            nn.LayerNorm(dim),
            Linear(dim, dim * ratio),
            nn.ReLU(inplace=True),
            Linear(dim * ratio, dim),
            nn.Dropout(dropout),
        )
