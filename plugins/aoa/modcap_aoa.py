"""Attention on Attention (Huang et al., 2019): a gate that asks whether what attention found answers the query."""

import torch
from torch import Tensor, nn

from modcap.models import Linear, PackedDecoder, Packing, State, all_features, masked_mean, with_features
from modcap.registry import DECODERS, ENCODERS
from modcap.structures import Visual

KeysValues = tuple[Tensor, Tensor]  # Each (images, heads, positions, dim / heads).


class AoA(nn.Module):
    """Multi-head attention to an image, then an information vector and a gate, both from the query and its result."""

    def __init__(self, dim: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads must divide the width {dim}, and {num_heads} does not.")
        self.num_heads = num_heads
        self.query, self.key, self.value = Linear(dim, dim), Linear(dim, dim), Linear(dim, dim)
        self.information, self.gate = Linear(2 * dim, dim), Linear(2 * dim, dim)
        self.dropout = nn.Dropout(dropout)

    def remember(self, features: Tensor) -> KeysValues:
        """Keys and values of ``features``, ``(images, positions, dim)``."""
        return self._heads(self.key(features)).contiguous(), self._heads(self.value(features)).contiguous()

    def forward(self, x: Tensor, image: KeysValues, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """``x`` and the result are ``(images, queries, dim)``. ``mask`` is ``True`` at the real positions.

        Also gives the attention's weights, ``(images, heads, queries, positions)``.
        """
        query, (key, value) = self.query(x), image
        scores = self._heads(query) @ key.mT / key.shape[-1] ** 0.5
        weights = (scores if mask is None else scores.where(mask[:, None, None], -torch.inf)).softmax(dim=-1)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        both = self.dropout(torch.cat([query, attended], dim=-1))
        return self.gate(both).sigmoid() * self.information(both), weights

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class RefiningLayer(nn.Module):
    """Self-attention with AoA, a residual and a norm. It has no feed-forward network."""

    def __init__(self, dim: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.aoa, self.norm = AoA(dim, num_heads, dropout), nn.LayerNorm(dim)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """``x`` and the result are ``(images, positions, dim)``."""
        refined, _ = self.aoa(x, self.aoa.remember(x), mask)
        return self.norm(x + refined)


@ENCODERS.register_module()
class AoAEncoder(nn.Module):
    """AoANet's refining encoder, over the grid and the regions as one set."""

    def __init__(
        self,
        dim: int,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        num_layers: int = 6,
        num_heads: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        projection = {"type": "Encoder", "positional": False, "dropout": dropout}
        self.project = ENCODERS.build(projection, dim=dim, grid_dim=grid_dim, region_dim=region_dim)
        self.layers = nn.ModuleList(RefiningLayer(dim, num_heads, dropout) for _ in range(num_layers))

    def forward(self, visual: Visual) -> Visual:
        visual = self.project(visual)
        x, mask = all_features(visual)
        for layer in self.layers:
            x = layer(x, mask)
        return with_features(visual, x)


@DECODERS.register_module()
class AoADecoder(PackedDecoder):
    """AoANet's decoder: an LSTM asks the image through AoA, and the answer gives the word and feeds the next step."""

    def __init__(self, dim: int, vocab_size: int, num_heads: int = 8, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, dim)
        self.lstm = nn.LSTMCell(2 * dim, dim)
        # An LSTM's output is far smaller than the unit-variance features that it is compared and joined with.
        self.norm = nn.LayerNorm(dim)
        self.aoa = AoA(dim, num_heads, dropout)
        self.dropout = nn.Dropout(dropout)
        self.classifier = Linear(dim, vocab_size)

    def start(self, visual: Visual) -> State:
        features, mask = all_features(visual)
        mean = masked_mean(features, mask)
        blank = torch.zeros_like(mean)
        return State((self.aoa.remember(features), mask), (mean, blank, blank, blank))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self.attention_maps(visual, tokens)[0]

    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        (image, mask), (mean, context, hidden, cell) = state
        contexts, looked = [], []
        for token in tokens.unbind(dim=1):
            inputs = self.dropout(torch.cat([self.embedding(token), mean + context], dim=-1))
            hidden, cell = self.lstm(inputs, (hidden, cell))
            # An image's rows are its queries.
            context, weights = self.aoa(self.norm(hidden).unflatten(0, (len(image[0]), -1)), image, mask)
            context = context.flatten(0, 1)
            contexts.append(context)
            looked.append(weights)
        if maps is not None:
            maps.append(torch.stack([weights.mean(dim=1).flatten(0, 1) for weights in looked], dim=1))
        logits = self.classifier(self.dropout(packing.pack(torch.stack(contexts, dim=1))))
        return logits, State(state.shared, (mean, context, hidden, cell))
