"""These searches choose among a beam's captions: by consensus, by expected CIDEr, or by their fit to the image."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modcap.models.decoders.base import Decoder
from modcap.models.regression import CiderRegression
from modcap.models.siglip import image_text, prompted
from modcap.registry import SEARCHES
from modcap.search.base import Hypotheses, Search
from modcap.search.beam import BeamSearch
from modcap.structures import Visual
from modcap.text.cider import DocumentFrequency, cider_d, norms
from modcap.text.scored_words import ScoredWords
from modcap.text.vocabulary import Vocabulary
from modcap.utils.devices import Compute

_MAX_CANDIDATES = 100


@SEARCHES.register_module()
class Consensus(Search):
    """Of a wide beam's captions, the one that agrees most with them all, each weighed by its probability.

    Args:
        candidates: The width of the beam. Its captions are also the voters.
        length_penalty: That of the beam.
        vote_temperature: Above 1 makes the votes more equal.
        n_best: How many captions to give for an image, at most ``candidates``.
    """

    def __init__(
        self,
        candidates: int = 16,
        length_penalty: float = 0.0,
        vote_temperature: float = 2.0,
        n_best: int = 1,
        **limits: Any,
    ) -> None:
        super().__init__(**limits)
        _check_counts(n_best, candidates)
        if not vote_temperature > 0:  # NaN is refused too.
            raise ValueError(f"expected vote_temperature > 0, not {vote_temperature}.")
        self.beam = BeamSearch(candidates, length_penalty, n_best=candidates, **limits)
        self.vote_temperature, self.n_best = vote_temperature, n_best

    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        candidates = self.beam(decoder, visual)
        votes = (candidates.log_probs / self.vote_temperature).softmax(dim=1).cpu()
        return _best(candidates, self._scores(candidates.tokens, votes, visual), self.n_best)

    def _scores(self, tokens: Tensor, votes: Tensor, visual: Visual) -> Tensor:
        """Give each candidate's mean CIDEr-D against the voters, ``(images, candidates)``."""
        words = ScoredWords(self.vocabulary)
        # An image at a time, as every pair of positions in every pair of its captions is compared.
        agreement = torch.stack([_agreement(words.of_tokens(own)) for own in tokens])
        return (agreement * votes[:, None]).sum(dim=2)


@SEARCHES.register_module()
class RegressionConsensus(Consensus):
    """``Consensus``, joined to a regression that is fitted to the training split, and that the model folder holds.

    A caption's score blends two estimates of its CIDEr-D: the beam's vote, with the training split's weights of
    n-grams, and the regression's.

    Args:
        regression_weight: The regression's share, from 0 to 1.
    """

    needs_regression = True
    vocabulary: Vocabulary

    def __init__(
        self,
        vocabulary: Vocabulary,
        regression: CiderRegression | None = None,
        regression_weight: float = 0.85,
        **options: Any,
    ) -> None:
        super().__init__(vocabulary=vocabulary, **options)
        if not 0 <= regression_weight <= 1:
            raise ValueError(f"expected 0 <= regression_weight <= 1, not {regression_weight}.")
        self.regression, self.regression_weight = regression, regression_weight

    def _scores(self, tokens: Tensor, votes: Tensor, visual: Visual) -> Tensor:
        assert self.regression is not None
        assert visual.summary is not None
        cider, (images, count) = self.regression.cider, votes.shape
        texts = [[self.vocabulary.decode(row) for row in own] for own in tokens.tolist()]
        agreement = torch.stack([_agreement(cider.words.of_texts(own), cider.frequency) for own in texts])
        voted = (agreement * votes[:, None]).sum(dim=2)
        # Every image is scored against every image's candidates, which is cheap, and keeps its own.
        expected = self.regression.expected(visual.summary.numpy(), list(chain(*texts)))
        own = torch.from_numpy(expected).reshape(images, images, count).diagonal().T
        return (1 - self.regression_weight) * voted + self.regression_weight * own


@SEARCHES.register_module()
class Rerank(Search):
    """Of a wide beam's captions, the one with the best ``SigLIP`` score. It needs the ``hf`` extra.

    Args:
        candidates: The width of the beam.
        length_penalty: That of the beam.
        n_best: How many captions to give for an image, at most ``candidates``.
    """

    needs_embedding = True
    vocabulary: Vocabulary

    def __init__(
        self, vocabulary: Vocabulary, candidates: int = 8, length_penalty: float = 0.0, n_best: int = 1, **limits: Any
    ) -> None:
        super().__init__(vocabulary=vocabulary, **limits)
        _check_counts(n_best, candidates)
        self.beam = BeamSearch(candidates, length_penalty, n_best=candidates, vocabulary=vocabulary, **limits)
        self.n_best = n_best

    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        assert visual.embedding is not None
        candidates = self.beam(decoder, visual)
        captions = [self.vocabulary.decode(row) for row in candidates.tokens.flatten(0, 1).tolist()]
        texts = image_text(compute=Compute(visual.device)).embed_texts(prompted(captions))
        cosines = (texts.unflatten(0, candidates.log_probs.shape) * visual.embedding.cpu()[:, None]).sum(dim=-1)
        return _best(candidates, cosines, self.n_best)


def _agreement(words: np.ndarray, frequency: DocumentFrequency | None = None) -> Tensor:
    """Give the CIDEr-D of each caption against each other. With no ``frequency``, all n-grams weigh the same."""
    return torch.from_numpy(cider_d(words[:, None], words[None], norms(words, frequency)[None], frequency))


def _check_counts(n_best: int, candidates: int) -> None:
    if not 1 <= n_best <= candidates <= _MAX_CANDIDATES:
        raise ValueError(f"expected 1 <= n_best <= candidates <= {_MAX_CANDIDATES}, not {n_best} and {candidates}.")


def _best(candidates: Hypotheses, scores: Tensor, count: int) -> Hypotheses:
    """Keep each image's ``count`` candidates with the highest ``scores``, ``(images, candidates)`` on the CPU."""
    tokens, log_probs = candidates
    ranking = scores.where(log_probs.isfinite().cpu(), -torch.inf).argsort(descending=True, stable=True)
    best = ranking[:, :count].to(tokens.device)
    return Hypotheses(tokens.take_along_dim(best[..., None], dim=1), log_probs.gather(1, best))
