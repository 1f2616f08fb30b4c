"""The A2C paper's decoder."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from modcap.models.cpu import Linear
from modcap.models.decoders.base import State
from modcap.models.decoders.packed import CausalTransformer, CrossMHA, PackedDecoder, Packing
from modcap.models.layers import masked_mean
from modcap.registry import DECODERS
from modcap.structures import Visual

Memory = tuple[Tensor, Tensor]  # An LSTM's hidden state and cell, each (rows, dim).


class PackedLSTM(nn.Module):
    """An LSTM whose inputs are projected all at once, which leaves only the recurrence to the loop."""

    def __init__(self, in_dim: int, dim: int) -> None:
        super().__init__()
        self.input = Linear(in_dim, 4 * dim)
        self.recurrent = Linear(dim, 4 * dim, bias=False)

    def forward(
        self, x: Tensor, packing: Packing, memory: Memory, steady: Tensor | None = None
    ) -> tuple[Tensor, Memory]:
        """``x`` and the result are packed, ``(tokens, in_dim)`` and ``(tokens, dim)``.

        ``steady``, ``(rows, 4 * dim)``, is the projection of a further input that is the same at every step.
        """
        (hidden, cell), outputs = memory, []
        inputs = packing.unpack(self.input(x))
        for gates in (inputs if steady is None else inputs + steady[:, None]).unbind(dim=1):
            input_gate, forget_gate, candidate, output_gate = (gates + self.recurrent(hidden)).chunk(4, dim=-1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return packing.pack(torch.stack(outputs, dim=1)), (hidden, cell)


@DECODERS.register_module()
class AttentionLSTM(PackedDecoder):
    """A semantic Transformer and two LSTMs, with attention to the grid and the regions between (A2C, eq. 7 to 11).

    It also runs on a grid or on regions alone.

    Args:
        semantic_layers: Layers of the Transformer over the words so far.
        num_heads: Heads of that Transformer, and of the attention to the image.
        ff_ratio: Width of its feed-forward networks, in multiples of ``dim``.
    """

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        grid_dim: int | None = None,
        region_dim: int | None = None,
        semantic_layers: int = 1,
        num_heads: int = 8,
        ff_ratio: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, dim)
        self.semantic = CausalTransformer(dim, semantic_layers, num_heads, ff_ratio, dropout)
        self.first, self.first_image = PackedLSTM(2 * dim, dim), Linear(dim, 4 * dim, bias=False)
        sources = {"top_down": grid_dim, "bottom_up": region_dim}
        self.attentions = nn.ModuleDict({name: CrossMHA(dim, num_heads) for name, width in sources.items() if width})
        self.second = PackedLSTM((len(self.attentions) + 1) * dim, dim)
        # An LSTM's output is far smaller than the unit-variance features that it is joined with.
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.classifier = Linear(dim, vocab_size)

    def start(self, visual: Visual) -> State:
        sources = [(x, mask) for x, mask in ((visual.grid, None), (visual.regions, visual.mask)) if x is not None]
        attentions = cast(Iterable[CrossMHA], self.attentions.values())
        images = [(a.remember(x), mask) for a, (x, mask) in zip(attentions, sources, strict=True)]
        mean = masked_mean(*sources[0])
        blank = (torch.zeros_like(mean), torch.zeros_like(mean))
        return State(images, (self.first_image(mean), self.semantic.begin(len(mean)), blank, blank))

    def attention(self, visual: Visual, tokens: Tensor) -> Tensor:
        return torch.cat(self.attention_maps(visual, tokens), dim=-1) / len(self.attentions)

    def read(
        self, state: State, tokens: Tensor, packing: Packing, maps: list[Tensor] | None = None
    ) -> tuple[Tensor, State]:
        image, past, first, second = state.own
        words = self.dropout(self.embedding(packing.pack(tokens)))
        semantics, past = self.semantic(words, packing, past)
        hidden, first = self.first(torch.cat([words, semantics], dim=-1), packing, first, image)
        query = self.first_norm(hidden)
        sources = zip(self.attentions.values(), state.shared, strict=True)
        seen = [attention(query, packing, *source, maps) for attention, source in sources]
        hidden, second = self.second(self.dropout(torch.cat([*seen, query], dim=-1)), packing, second)
        logits = self.classifier(self.dropout(self.second_norm(hidden)))
        return logits, State(state.shared, (image, past, first, second))
