"""The Up-Down decoder (Anderson et al., 2018)."""

import torch
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.decoders.base import State, all_features
from modcap.models.decoders.packed import PackedDecoder, Packing
from modcap.models.layers import masked_mean
from modcap.registry import DECODERS
from modcap.structures import Visual


class AdditiveAttention(nn.Module):
    """Weigh the image's features by a one-layer network on each feature and the query."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.key = Linear(dim, hidden_dim)
        self.query = Linear(dim, hidden_dim, bias=False)
        self.score = nn.Linear(hidden_dim, 1, bias=False)

    def forward(self, query: Tensor, keys: Tensor, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """``query`` and the result are ``(rows, dim)``. Also gives the weights, ``(rows, positions)``.

        ``keys`` is ``self.key(features)``, and ``mask`` is ``(images, positions)``, ``True`` where real.
        """
        queries = self.query(query).unflatten(0, (len(features), -1, 1))
        scores = self.score((keys[:, None] + queries).tanh())[..., 0]
        weights = (scores if mask is None else scores.where(mask[:, None], -torch.inf)).softmax(dim=-1)
        return (weights @ features).flatten(0, 1), weights.flatten(0, 1)


@DECODERS.register_module()
class UpDown(PackedDecoder):
    """An attention LSTM that chooses where to look, and a language LSTM that says what is there (Anderson et al.).

    The grid and the regions are one set of features, and each LSTM's output is layer-normed.

    Args:
        attention_dim: Width of the attention's hidden layer; by default half of ``dim``.
    """

    def __init__(self, dim: int, vocab_size: int, attention_dim: int | None = None, dropout: float = 0.1) -> None:
        super().__init__()
        if attention_dim is not None and attention_dim < 1:
            raise ValueError("attention_dim must be at least 1, or None for half of dim.")
        self.embedding = nn.Embedding(vocab_size, dim)
        self.attention_lstm = nn.LSTMCell(3 * dim, dim)
        self.look = AdditiveAttention(dim, attention_dim or (dim + 1) // 2)
        self.language_lstm = nn.LSTMCell(2 * dim, dim)
        # An LSTM's output is far smaller than the unit-variance features. Without these norms, training stalls.
        self.attention_norm, self.language_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.classifier = Linear(dim, vocab_size)

    def start(self, visual: Visual) -> State:
        features, mask = all_features(visual)
        mean = masked_mean(features, mask)
        blank = (torch.zeros_like(mean), torch.zeros_like(mean))
        return State((self.look.key(features), features, mask), (mean, blank, blank))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return self.attention_maps(visual, tokens)[0]

    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        mean, attending, language = state.own  # Each LSTM's memory is its hidden state and its cell.
        outputs, looked = [], []
        for word in self.dropout(self.embedding(tokens)).unbind(dim=1):
            attending = self.attention_lstm(torch.cat([language[0], mean, word], dim=-1), attending)
            query = self.attention_norm(attending[0])
            seen, weights = self.look(query, *state.shared)
            language = self.language_lstm(torch.cat([seen, query], dim=-1), language)
            outputs.append(language[0])
            looked.append(weights)
        if maps is not None:
            maps.append(torch.stack(looked, dim=1))
        logits = self.classifier(self.dropout(self.language_norm(packing.pack(torch.stack(outputs, dim=1)))))
        return logits, State(state.shared, (mean, attending, language))
