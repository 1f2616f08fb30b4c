"""Finds where a caption's sentences end."""

import re
from functools import lru_cache

from modcap.text.tokenizer import tokenize


@lru_cache(maxsize=2**15)
def ends_sentence(word: str) -> bool:
    """Tell whether a word ends a sentence. An abbreviation, as in "St. Paul", keeps its stop when it is tokenised."""
    is_abbreviation = any(token.endswith(".") for token in tokenize(f"{word} and"))
    return re.search(r"[.!?。！？][\"')”’]*$", word) is not None and not is_abbreviation  # noqa: RUF001


def whole_sentences(text: str) -> list[str]:
    """Split a text into its sentences, each on one line. An unfinished last one is left out."""
    sentences, words = [], []
    for word in text.split():
        words.append(word)
        if ends_sentence(word):
            sentences.append(" ".join(words))
            words = []
    return [*sentences, " ".join(words)] if words and words[-1].endswith(".") else sentences  # As "in the U.S." does.
