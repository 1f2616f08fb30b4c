"""Attention from words to the image."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from modcap.models.decoders.words import KeysValues, Packing
from modcap.models.layers import attend, check_heads, merge_heads, split_heads
from modcap.models.linear import Linear
from modcap.structures import Visual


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
        """Keys and values of ``features``, ``(images, positions, dim)``."""
        key, value = self.key_value(features).chunk(2, dim=-1)
        return split_heads(key, self.num_heads), split_heads(value, self.num_heads)

    def forward(self, words: Tensor, packing: Packing, image: KeysValues, mask: Tensor | None) -> Tensor:
        """``words`` and the result are packed. ``mask`` is ``(images, positions)``, ``True`` where real."""
        query, visible = self._ask(words, packing, image, mask)
        attended = merge_heads(attend(query, *image, visible))
        return self.out(packing.pack(attended.reshape(packing.rows, packing.length, -1)))

    def weights(self, words: Tensor, packing: Packing, image: KeysValues, mask: Tensor | None) -> Tensor:
        """The heads' mean attention ``(rows, length, positions)``, which the fused ``forward`` never forms."""
        query, visible = self._ask(words, packing, image, mask)
        scores = query @ image[0].mT / query.shape[-1] ** 0.5
        scores = scores if visible is None else scores.where(visible, -torch.inf)
        return scores.softmax(dim=-1).mean(dim=1).reshape(packing.rows, packing.length, -1)

    def _ask(
        self, words: Tensor, packing: Packing, image: KeysValues, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """All of an image's words as one sequence of queries, and the mask to go with them."""
        query = packing.unpack(self.query(words)).view(len(image[0]), -1, words.shape[-1])
        return split_heads(query, self.num_heads), None if mask is None else mask[:, None, None]


def recorded_weights(decoder: nn.Module, visual: Visual, tokens: Tensor) -> list[Tensor]:
    """Run ``decoder``, and give the weights of each of its ``CrossMHA`` in the order of their use."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, CrossMHA):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, inputs: found.append(m.weights(*inputs)))
                )
        decoder(visual, tokens)
    return found
