"""Attention on Attention (Huang et al., 2019): a gate that asks whether what attention found answers the query."""

import torch
from torch import Tensor, nn

from modcap.models import Decoder, Linear, State, all_features, masked_mean, with_features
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
class AoADecoder(Decoder):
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

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        context, _, state = self._advance(state, token)
        return self.classifier(self.dropout(context)), state

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._unroll(visual, tokens)[0]))

    def logits_at(self, visual: Visual, tokens: Tensor, keep: Tensor) -> Tensor:
        return self.classifier(self.dropout(self._unroll(visual, tokens)[0][keep]))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self._unroll(visual, tokens)[1]

    def _advance(self, state: State, token: Tensor) -> tuple[Tensor, Tensor, State]:
        """Read one token per row. Gives the context ``(rows, dim)``, the heads' mean attention and the new state."""
        (image, mask), (mean, context, hidden, cell) = state
        hidden, cell = self.lstm(
            self.dropout(torch.cat([self.embedding(token), mean + context], dim=-1)), (hidden, cell)
        )
        # An image's rows are its queries.
        context, weights = self.aoa(self.norm(hidden).unflatten(0, (len(image[0]), -1)), image, mask)
        context = context.flatten(0, 1)
        return context, weights.mean(dim=1).flatten(0, 1), State(state.shared, (mean, context, hidden, cell))

    def _unroll(self, visual: Visual, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The context and the attention after each of ``tokens``."""
        state, contexts, maps = self.start(visual).repeat(len(tokens) // visual.images), [], []
        for token in tokens.unbind(dim=1):
            context, weights, state = self._advance(state, token)
            contexts.append(context)
            maps.append(weights)
        return torch.stack(contexts, dim=1), torch.stack(maps, dim=1)
