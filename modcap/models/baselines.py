"""These models repeat training captions: the nearest-neighbour baseline, and the instant model."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.errors import ConfigError
from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder, State
from modcap.registry import BACKBONES, MODELS, Inner
from modcap.structures import Visual
from modcap.text.cider import ORDERS, DocumentFrequency, ngram_numbers, tf_idf
from modcap.text.scored_words import ScoredWords
from modcap.text.vocabulary import END, PAD, UNKNOWN, Vocabulary

_LEAST_PROBABILITY = 1e-4


def image_keys(visual: Visual) -> Tensor:
    """Give the unit vectors ``(images, dim)`` by which images are compared."""
    return F.normalize(visual.leading.mean(dim=1), dim=-1)


class CandidateDecoder(Decoder):
    """This decoder says the neighbours' caption that agrees most with their other captions.

    Each token's probability is that agreement, from 0 to 1, and the rest goes to the unknown token.

    Attributes:
        keys: ``(training images, dim)``, from ``image_keys``.
        captions: ``(training images, captions, length)``: tokens, the end token, then padding.
    """

    keys: Tensor
    captions: Tensor

    def __init__(
        self, neighbours: int, dim: int, vocab_size: int, memory: Sequence[int], vocabulary: Vocabulary | None
    ) -> None:
        super().__init__()
        self.neighbours, self.vocab_size, self.vocabulary = min(neighbours, memory[0]), vocab_size, vocabulary
        self.register_buffer("keys", torch.zeros(memory[0], dim))
        self.register_buffer("captions", torch.zeros(*memory, dtype=torch.int32))

    @cached_property
    def _corpus(self) -> tuple[np.ndarray, DocumentFrequency]:
        """The captions as scored words, and their n-grams' weights. It waits for the captions to be loaded."""
        words = ScoredWords(self.vocabulary).of_tokens(self.captions.flatten(0, 1).long())
        by_image = words.reshape(*self.captions.shape[:2], -1)
        return by_image, DocumentFrequency(list(by_image))

    def _consensus(self, images: Tensor) -> tuple[Tensor, float]:
        """Give these images' caption with the best mean TF-IDF cosine (plain CIDEr) with the rest, and that mean."""
        words, frequency = self._corpus
        tokens, candidates = self.captions[images].flatten(0, 1), np.concatenate(words[images.tolist()])
        agreement = np.zeros(len(candidates))
        for (idf, count, norm), ngrams in zip(tf_idf(candidates, frequency), ngram_numbers(candidates), strict=True):
            unit = idf / np.maximum(norm, 1e-300)
            totals = np.bincount(ngrams.ravel(), unit.ravel())
            agreement += (unit * (totals[ngrams] - count * unit)).sum(axis=0)
        # Of captions that are equal but for rounding, the first is the nearest image's.
        real = tokens[:, 0].cpu().numpy() != PAD
        best = int(np.where(real, agreement.round(9), -1).argmax())
        return tokens[best], agreement[best].item() / (ORDERS * max(1, int(real.sum()) - 1))

    def start(self, visual: Visual) -> State:
        nearest = (image_keys(visual) @ self.keys.T).topk(self.neighbours).indices
        captions, agreements = zip(*map(self._consensus, nearest), strict=True)
        probability = torch.tensor(agreements, device=visual.device).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return State(None, (torch.stack(captions).long(), probability))

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        captions, probability = state.own
        logits = probability.new_full((len(captions), self.vocab_size), -1e4)
        logits[:, UNKNOWN] = (1 - probability).log()
        logits.scatter_(1, captions[:, :1].where(captions[:, :1] != PAD, END), probability.log()[:, None])
        return logits, State(None, (F.pad(captions[:, 1:], (0, 1), value=END), probability))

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

    part_arguments: ClassVar = {"backbone": Inner(BACKBONES)}
    shared_arguments = ()
    holds_training_captions = True  # The model's card says so.

    def __init__(
        self,
        backbone: Backbone,
        vocab_size: int,
        neighbours: int = 30,
        memory: Sequence[int] = (1, 1, 1),
        vocabulary: Vocabulary | None = None,
    ) -> None:
        if neighbours < 1:
            raise ValueError("neighbours must be at least 1.")
        decoder = CandidateDecoder(neighbours, backbone.dim, vocab_size, memory, vocabulary)
        super().__init__(nn.Identity(), decoder, backbone)


class _NoDecoder(Decoder):
    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        raise ConfigError(
            "this model chooses among its training captions, and writes none of its own. "
            "So it takes no other search, no options of beam search or sampling, and no further training."
        )


@MODELS.register_module()
class Instant(CaptionModel):
    """A frozen backbone alone, whose search ``Retrieval`` picks the training caption that should score best."""

    part_arguments: ClassVar = {"backbone": Inner(BACKBONES)}
    shared_arguments = ()

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(nn.Identity(), _NoDecoder(), backbone)
