"""The Meshed-Memory Transformer (Cornia et al., 2020): learned keys and values, and gates on every encoder layer."""

from collections.abc import Iterable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap import ModcapError
from modcap.models import Linear, PackedDecoder, Packing, State, all_features, with_features
from modcap.registry import DECODERS, ENCODERS
from modcap.structures import Visual

KeysValues = tuple[Tensor, Tensor]  # Each (batch, heads, positions, dim / heads).


class Attention(nn.Module):
    """Multi-head attention in steps, so that its linear layers can skip padding, and keys and values can be kept."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads must divide the width {dim}, and {num_heads} does not.")
        self.num_heads = num_heads
        self.query, self.key, self.value, self.out = (Linear(dim, dim) for _ in range(4))

    def remember(self, x: Tensor) -> KeysValues:
        """Keys and values of ``x``, ``(batch, positions, dim)``."""
        return self.heads(self.key(x)), self.heads(self.value(x))

    def heads(self, x: Tensor) -> Tensor:
        """From ``(batch, positions, dim)`` to ``(batch, heads, positions, dim / heads)``."""
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


def _attend(query: Tensor, source: KeysValues, visible: Tensor | None) -> Tensor:
    """What the heads find, joined as ``(batch, queries, dim)``. ``visible`` is ``True`` for the keys that they see."""
    return F.scaled_dot_product_attention(query, *source, visible).transpose(1, 2).flatten(2)


def _weights(query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
    """The heads' mean attention, ``(batch, queries, positions)``."""
    scores = query @ key.mT / key.shape[-1] ** 0.5
    return (scores if visible is None else scores.where(visible, -torch.inf)).softmax(dim=-1).mean(dim=1)


def _joined(first: KeysValues, second: KeysValues) -> KeysValues:
    return torch.cat([first[0], second[0]], dim=2), torch.cat([first[1], second[1]], dim=2)


class AddNorm(nn.Module):
    """A residual, then a norm."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(dim)

    def forward(self, x: Tensor, change: Tensor) -> Tensor:
        return self.norm(x + self.dropout(change))


def _feed_forward(dim: int, ratio: int) -> nn.Module:
    return nn.Sequential(Linear(dim, dim * ratio), nn.ReLU(), Linear(dim * ratio, dim))


class MemoryAttention(nn.Module):
    """Self-attention whose keys and values have further slots, which are learned and depend on no image."""

    def __init__(self, dim: int, num_heads: int, slots: int) -> None:
        super().__init__()
        self.attention = Attention(dim, num_heads)
        head_dim = dim // num_heads
        self.keys = nn.Parameter(torch.randn(1, num_heads, slots, head_dim) / head_dim**0.5)
        self.values = nn.Parameter(torch.randn(1, num_heads, slots, head_dim) / max(slots, 1) ** 0.5)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """``x`` and the result are ``(images, positions, dim)``. ``mask`` is ``True`` at the real positions."""
        memory = self.keys.expand(len(x), -1, -1, -1), self.values.expand(len(x), -1, -1, -1)
        visible = None if mask is None else F.pad(mask, (0, self.keys.shape[2]), value=True)[:, None, None]
        own = self.attention
        return own.out(_attend(own.heads(own.query(x)), _joined(own.remember(x), memory), visible))


class EncoderLayer(nn.Module):
    def __init__(self, dim: int, num_heads: int, slots: int, ff_ratio: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.after_attention = MemoryAttention(dim, num_heads, slots), AddNorm(dim, dropout)
        self.feed_forward, self.after_feed_forward = _feed_forward(dim, ff_ratio), AddNorm(dim, dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """``x`` and the result are ``(images, positions, dim)``."""
        x = self.after_attention(x, self.attention(x, mask))
        return self.after_feed_forward(x, self.feed_forward(x))


@ENCODERS.register_module()
class MemoryEncoder(nn.Module):
    """The memory-augmented encoder, over the grid and the regions as one set. It passes on every layer's result.

    Args:
        memory_slots: Learned keys and values in each layer; 0 gives plain self-attention.
        ff_ratio: Width of the feed-forward networks, in multiples of ``dim``.
    """

    def __init__(
        self,
        dim: int,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        num_layers: int = 3,
        num_heads: int = 8,
        memory_slots: int = 40,
        ff_ratio: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if num_layers < 1 or memory_slots < 0:
            raise ValueError("num_layers must be at least 1, and memory_slots at least 0.")
        projection = {"type": "Encoder", "positional": False, "dropout": dropout}
        self.project = ENCODERS.build(projection, dim=dim, grid_dim=grid_dim, region_dim=region_dim)
        self.layers = nn.ModuleList(
            EncoderLayer(dim, num_heads, memory_slots, ff_ratio, dropout) for _ in range(num_layers)
        )

    def forward(self, visual: Visual) -> Visual:
        visual = self.project(visual)
        (x, mask), results = all_features(visual), []
        for layer in self.layers:
            x = layer(x, mask)
            results.append(x)
        return with_features(visual, x)._replace(earlier_layers=tuple(results[:-1]))


class MeshedAttention(nn.Module):
    """Words attend to each encoder layer, and a gate for each layer weighs what they find, channel by channel."""

    def __init__(self, dim: int, num_heads: int, encoder_layers: int) -> None:
        super().__init__()
        self.attention = Attention(dim, num_heads)
        self.gates = nn.ModuleList(Linear(2 * dim, dim) for _ in range(encoder_layers))

    def forward(
        self, words: Tensor, packing: Packing, image: list[KeysValues], mask: Tensor | None, maps: list[Tensor] | None
    ) -> Tensor:
        """``words`` and the result are packed, ``(tokens, dim)``. ``mask`` is ``True`` at the image's real positions.

        ``maps``, if given, gains the attention to each layer, ``(rows, length, positions)``.
        """
        own, by_row = self.attention, (packing.rows, packing.length, -1)
        # All of an image's words are one sequence of queries.
        query = own.heads(packing.unpack(own.query(words)).view(len(image[0][0]), -1, words.shape[-1]))
        visible = None if mask is None else mask[:, None, None]
        total = torch.zeros_like(words)
        for gate, layer in zip(self.gates, image, strict=True):
            found = own.out(packing.pack(_attend(query, layer, visible).reshape(by_row)))
            total = total + gate(torch.cat([words, found], dim=-1)).sigmoid() * found
            if maps is not None:
                maps.append(_weights(query, layer[0], visible).view(by_row))
        return total / len(self.gates) ** 0.5


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, num_heads: int, encoder_layers: int, ff_ratio: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.after_attention = Attention(dim, num_heads), AddNorm(dim, dropout)
        self.mesh, self.after_mesh = MeshedAttention(dim, num_heads, encoder_layers), AddNorm(dim, dropout)
        self.feed_forward, self.after_feed_forward = _feed_forward(dim, ff_ratio), AddNorm(dim, dropout)

    def forward(
        self,
        y: Tensor,
        packing: Packing,
        past: KeysValues,
        image: list[KeysValues],
        mask: Tensor | None,
        maps: list[Tensor] | None,
    ) -> tuple[Tensor, KeysValues]:
        """``y`` and the result are packed, ``(tokens, dim)``. Also gives ``past`` with ``y`` added."""
        own = self.attention
        query, key, value = (own.heads(packing.unpack(linear(y))) for linear in (own.query, own.key, own.value))
        words = _joined(past, (key, value))
        causal = y.new_ones(packing.length, words[0].shape[2], dtype=torch.bool).tril(past[0].shape[2])
        y = self.after_attention(y, own.out(packing.pack(_attend(query, words, causal))))
        y = self.after_mesh(y, self.mesh(y, packing, image, mask, maps))
        return self.after_feed_forward(y, self.feed_forward(y)), words


@DECODERS.register_module()
class MeshedDecoder(PackedDecoder):
    """A Transformer decoder in which every layer attends to every layer of the encoder.

    Args:
        encoder_layers: How many of the encoder's layers it reads, from the last. With 1, any encoder will do.
        ff_ratio: Width of the feed-forward networks, in multiples of ``dim``.
    """

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        encoder_layers: int = 3,
        num_layers: int = 3,
        num_heads: int = 8,
        ff_ratio: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if min(num_layers, encoder_layers) < 1:
            raise ValueError("num_layers and encoder_layers must be at least 1, or the decoder never sees the image.")
        self.encoder_layers = encoder_layers
        self.embedding, self.dropout = nn.Embedding(vocab_size, dim), nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            DecoderLayer(dim, num_heads, encoder_layers, ff_ratio, dropout) for _ in range(num_layers)
        )
        self.classifier = Linear(dim, vocab_size)

    def start(self, visual: Visual) -> State:
        features, mask = all_features(visual)
        read = [*visual.earlier_layers, features][-self.encoder_layers :]
        if len(read) < self.encoder_layers:
            raise ModcapError(
                f"MeshedDecoder reads {self.encoder_layers} encoder layers, and the encoder passes on {len(read)}. "
                f"Set model.decoder.encoder_layers={len(read)}, or use a MemoryEncoder with enough layers."
            )
        layers = list(cast(Iterable[DecoderLayer], self.layers))
        images = [[layer.mesh.attention.remember(x) for x in read] for layer in layers]
        return State((images, mask), [layer.attention.remember(features[:, :0]) for layer in layers])

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return torch.stack(self.attention_maps(visual, tokens)).mean(dim=0)

    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        (images, mask), pasts = state
        words_so_far = tokens.new_full((len(tokens), 1), pasts[0][0].shape[2])
        y = self.dropout(packing.add_positions(self.embedding(packing.pack(tokens)), words_so_far))
        updated = []
        for layer, past, image in zip(self.layers, pasts, images, strict=True):
            y, past = layer(y, packing, past, image, mask, maps)
            updated.append(past)
        return self.classifier(y), State(state.shared, updated)
