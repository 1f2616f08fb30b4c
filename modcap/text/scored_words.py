"""Numbers captions by the words that the scorer sees, so that no score depends on how a vocabulary splits them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from modcap.text.cider import ORDERS
from modcap.text.tokenizer import tokenize
from modcap.text.vocabulary import END, PAD, SPECIAL, Vocabulary

if TYPE_CHECKING:
    from torch import Tensor


class ScoredWords:
    """Numbers the scorer's words, for ``modcap.text.cider``. Each new word gets a number of its own.

    Args:
        vocabulary: That of the tokens. Without one, every token is a word.
        with_end: Count the end token as a caption's last word.
    """

    def __init__(self, vocabulary: Vocabulary | None, with_end: bool = False) -> None:
        self.vocabulary, self.with_end = vocabulary, with_end
        known: dict[str, int] = {}
        self._tokens_are_words = False
        if vocabulary is not None:
            from modcap.text.words import Words  # It imports MMEngine, which the regression does without.

            if isinstance(vocabulary, Words):
                known, self._tokens_are_words = vocabulary.numbers, True
        self.numbers = defaultdict(count(len(SPECIAL) + len(known)).__next__, known)  # Threads may share it.

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Tokenise ``texts`` and number their words, padded to ``(texts, length)``."""
        rows = [[self.numbers[word] for word in tokenize(text)] for text in texts]
        if self.with_end:
            rows = [[*row, END] for row in rows]
        length = max(ORDERS, 1 + max(map(len, rows)))
        return np.array([row + [PAD] * (length - len(row)) for row in rows], np.int32)

    def of_tokens(self, tokens: "Tensor") -> np.ndarray:
        """Give the words, ``(rows, words)``, of ``(rows, length)``: tokens, the end token, then padding."""
        if self.vocabulary is None or self._tokens_are_words:
            words = tokens if self.with_end else tokens.masked_fill(tokens == END, PAD)
            return np.pad(words.cpu().numpy(), ((0, 0), (0, ORDERS - 1)), constant_values=PAD)
        return self.of_texts([self.vocabulary.decode(row) for row in tokens.tolist()])
