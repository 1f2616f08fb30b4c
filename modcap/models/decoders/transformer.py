"""The Transformer decoders: PCSFTr's, and the plain one."""

import torch
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.decoders.base import State, all_features
from modcap.models.decoders.packed import CrossMHA, KeysValues, MaskMHA, PackedDecoder, Packing
from modcap.models.layers import FeedForward, Layers, masked_mean
from modcap.registry import DECODERS
from modcap.structures import Visual


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, num_heads: int, ff_ratio: int, dropout: float) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(dim)
        self.self_attention = MaskMHA(dim, num_heads)
        self.cross_norm = nn.LayerNorm(dim)
        self.cross_attention = CrossMHA(dim, num_heads)
        self.dropout = nn.Dropout(dropout)
        self.feed_forward = FeedForward(dim, ff_ratio, dropout)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        past: KeysValues,
        image: KeysValues,
        mask: Tensor | None,
        maps: list[Tensor] | None,
    ) -> tuple[Tensor, KeysValues]:
        """``x`` and the result are packed, ``(tokens, dim)``."""
        attended, past = self.self_attention(self.self_norm(x), packing, past)
        x = x + self.dropout(attended)
        x = x + self.dropout(self.cross_attention(self.cross_norm(x), packing, image, mask, maps))
        return x + self.feed_forward(x), past


@DECODERS.register_module()
class Transformer(PackedDecoder):
    """The plain decoder: masked self-attention, then attention to the image.

    Args:
        ff_ratio: Width of the feed-forward network, in multiples of ``dim``.
    """

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        num_layers: int = 1,
        num_heads: int = 8,
        ff_ratio: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError("num_layers must be at least 1, or the decoder never sees the image.")
        self.embedding = nn.Embedding(vocab_size, dim)
        self.dropout = nn.Dropout(dropout)
        self.layers = Layers(DecoderLayer(dim, num_heads, ff_ratio, dropout) for _ in range(num_layers))
        self.norm = nn.LayerNorm(dim)
        self.classifier = Linear(dim, vocab_size)

    def prefix(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Give what self-attention sees before the first word, ``(images, length, dim)``. Here that is nothing."""
        return features[:, :0]

    def start(self, visual: Visual) -> State:
        features, mask = all_features(visual)
        prefix = self.prefix(features, mask)
        images = [layer.cross_attention.remember(features) for layer in self.layers]
        pasts = [layer.self_attention.begin(prefix) for layer in self.layers]
        position = features.new_zeros(len(features), 1, dtype=torch.long)
        return State((images, mask), (pasts, position))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return torch.stack(self.attention_maps(visual, tokens)).mean(dim=0)

    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        (images, mask), (pasts, position) = state
        x = self.dropout(packing.add_positions(self.embedding(packing.pack(tokens)), position))
        updated = []
        for layer, past, image in zip(self.layers, pasts, images, strict=True):
            x, past = layer(x, packing, past, image, mask, maps)
            updated.append(past)
        return self.classifier(self.norm(x)), State(state.shared, (updated, position + packing.length))


@DECODERS.register_module()
class SemanticTransformer(Transformer):
    """PCSFTr's decoder: with SMaskMHA, every word also attends to the image's mean feature (eq. 12 to 16)."""

    def prefix(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Give the global token ``g``, which joins the keys and values and asks no query."""
        return masked_mean(features, mask)[:, None]
