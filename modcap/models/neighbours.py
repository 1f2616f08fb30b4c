"""The baseline that learns nothing: it repeats what was said of the most similar training images."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder, State
from modcap.registry import MODELS
from modcap.structures import Visual
from modcap.text.vocabulary import END, PAD

Ngram = tuple[int, ...]


def _ngrams(caption: Sequence[int]) -> Counter[Ngram]:
    words = [token for token in caption if token not in (PAD, END)]
    return Counter(tuple(words[start : start + n]) for n in range(1, 5) for start in range(len(words) - n + 1))


def image_keys(visual: Visual) -> Tensor:
    """Unit vectors ``(images, dim)`` by which images are compared."""
    return F.normalize(visual.leading.mean(dim=1), dim=-1)


class _Recital(Decoder):
    """Says, with certainty, the neighbours' caption that agrees most with their other captions."""

    keys: Tensor
    captions: Tensor

    def __init__(self, neighbours: int, dim: int, vocab_size: int, memory: Sequence[int]) -> None:
        super().__init__()
        self.neighbours, self.vocab_size = min(neighbours, memory[0]), vocab_size
        self.register_buffer("keys", torch.zeros(memory[0], dim))
        self.register_buffer("captions", torch.zeros(*memory, dtype=torch.int32))

    @cached_property
    def _rarity(self) -> dict[Ngram, float]:
        images = Counter(ngram for own in self.captions.tolist() for ngram in set().union(*map(_ngrams, own)))
        return {ngram: math.log(len(self.captions) / count) for ngram, count in images.items()}

    def _unit_vector(self, caption: Sequence[int]) -> dict[Ngram, float]:
        """TF-IDF weights with each order scaled to length 1, so that a dot product is the plain CIDEr."""
        weights = {ngram: count * self._rarity[ngram] for ngram, count in _ngrams(caption).items()}
        norms = [math.hypot(*(w for ngram, w in weights.items() if len(ngram) == n)) or 1 for n in range(5)]
        return {ngram: weight / norms[len(ngram)] for ngram, weight in weights.items()}

    def _consensus(self, captions: list[list[int]]) -> list[int]:
        captions = [caption for caption in captions if caption[0] != PAD]
        vectors, total = list(map(self._unit_vector, captions)), Counter[Ngram]()
        for vector in vectors:
            total.update(vector)
        agreement = [sum(weight * (total[ngram] - weight) for ngram, weight in own.items()) for own in vectors]
        return captions[agreement.index(max(agreement))]

    def start(self, visual: Visual) -> State:
        nearest = (image_keys(visual) @ self.keys.T).topk(self.neighbours).indices
        chosen = [self._consensus(own) for own in self.captions[nearest].flatten(1, 2).tolist()]
        return State(None, torch.tensor(chosen, device=visual.device))

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        left = state.own.where(state.own != PAD, END)
        return (F.one_hot(left[:, 0], self.vocab_size) - 1) * 1e4, State(None, F.pad(left[:, 1:], (0, 1), value=END))

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        state, logits = self.start(visual).repeat(len(tokens) // visual.images), []
        for token in tokens.unbind(dim=1):
            step, state = self.step(state, token)
            logits.append(step)
        return torch.stack(logits, dim=1)


@MODELS.register_module()
class NearestNeighbours(CaptionModel):
    """The consensus caption of the most similar training images: the baseline that any model must beat.

    Args:
        neighbours: How many training images vote.
        memory: Training images, captions for each and tokens for each. It is set from the data.
    """

    def __init__(
        self, backbone: Backbone, vocab_size: int, neighbours: int = 30, memory: Sequence[int] = (1, 1, 1)
    ) -> None:
        if neighbours < 1:
            raise ValueError("neighbours must be at least 1.")
        super().__init__(nn.Identity(), _Recital(neighbours, backbone.dim, vocab_size, memory), backbone)
