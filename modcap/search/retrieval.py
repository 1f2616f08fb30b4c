"""This search writes nothing: it chooses among the training captions."""

import math

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from modcap.models.decoders.base import Decoder
from modcap.models.regression import CandidateTable, CiderRegression
from modcap.registry import SEARCHES
from modcap.search.base import MAX_LENGTH, Hypotheses, Search
from modcap.structures import Visual
from modcap.text.vocabulary import END, PAD, Vocabulary

_MOST_CAPTIONS = 100
_LEAST_CONFIDENCE = 1e-4


@SEARCHES.register_module()
class Retrieval(Search):
    """Give each image the training captions with the highest expected CIDEr-D. It never asks the decoder.

    A caption's ``log_probs`` are set so that its confidence is the regression's.

    Args:
        n_best: How many captions to give for an image.
        max_length: Only captions of up to this many words are chosen.
        min_length: Only captions of at least this many words are chosen.
        prefix: Only captions that begin with this text are chosen, in any letter case.
    """

    needs_regression, uses_decoder = True, False
    vocabulary: Vocabulary

    def __init__(
        self,
        vocabulary: Vocabulary,
        regression: CiderRegression | None = None,
        n_best: int = 1,
        max_length: int = MAX_LENGTH,
        min_length: int = 1,
        prefix: str = "",
    ) -> None:
        super().__init__(max_length, min_length, vocabulary=vocabulary)
        if not 1 <= n_best <= _MOST_CAPTIONS:
            raise ValueError(f"expected 1 <= n_best <= {_MOST_CAPTIONS}, not {n_best}.")
        self.regression, self.n_best, self._allowed = regression, n_best, None
        if regression and (prefix or min_length > 1 or max_length < MAX_LENGTH):
            self._allowed = np.array([self._fits(text, prefix) for text in regression.candidates])
            if not self._allowed.any():
                raise ValueError("no training caption has that prefix and length, and this model writes no other.")

    def _fits(self, text: str, prefix: str) -> bool:
        start, whole = (" ".join(each.casefold().split()) for each in (prefix, text))
        words = len(self.vocabulary.word_spans(self.vocabulary.encode(text)))
        return self.min_length <= words <= self.max_length and whole.startswith(start)

    def table(self) -> CandidateTable:
        """Give the regression as a table of the captions that this search may choose, spelt as it gives them."""
        assert self.regression is not None
        table, vocabulary = self.regression.table(self._allowed), self.vocabulary
        return table._replace(captions=[vocabulary.decode(vocabulary.encode(text)) for text in table.captions])

    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        assert self.regression is not None
        assert visual.summary is not None
        tokens, log_probs = [], []
        for choices in self.regression.choose(visual.summary.numpy(), self.n_best, self._allowed):
            for text, confidence in choices:
                own = self.vocabulary.encode(text)
                tokens.append(torch.tensor([*own, END]))
                words = len(self.vocabulary.word_spans(own))
                log_probs.append((words + 1) * math.log(max(confidence, _LEAST_CONFIDENCE)))
        padded = pad_sequence(tokens, batch_first=True, padding_value=PAD).unflatten(0, (visual.images, -1))
        return Hypotheses(
            padded.to(visual.device), torch.tensor(log_probs, device=visual.device).view(padded.shape[:2])
        )
