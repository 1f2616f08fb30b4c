"""Finds where a caption's sentences end."""

import re
from collections.abc import Iterable
from functools import lru_cache

import regex

from modcap.text.tokenizer import tokenize

_END = regex.compile(r"(?P<stop>\p{Sentence_Terminal})[\p{Quotation_Mark}\p{Close_Punctuation}*_]*$")
_AFTER_WIDE_STOP = re.compile(r"(?<=[。！？]) ?(?=\w)")  # noqa: RUF001


@lru_cache(maxsize=2**15)
def ends_sentence(word: str) -> bool:
    """Tell whether a word ends a sentence. An abbreviation, as in "St. Paul", keeps its stop when it is tokenised."""
    is_abbreviation = any(token.endswith(".") for token in tokenize(f"{word} and"))
    return re.search(r"[.!?。！？][\"')”’]*$", word) is not None and not is_abbreviation  # noqa: RUF001


def whole_sentences(text: str) -> list[str]:
    """Split a text in any script into its sentences, each on one line. An unfinished last one is left out."""
    sentences, words = [], []
    for word in _AFTER_WIDE_STOP.sub(" ", text).split():
        words.append(word)
        # Only a full stop may be an abbreviation's. Quotation marks of any language may follow it.
        if (end := _END.search(word)) and (end["stop"] != "." or ends_sentence(word[: end.end("stop")])):
            sentences.append(" ".join(words))
            words = []
    return [*sentences, " ".join(words)] if words and has_stop(words[-1]) else sentences  # As "in the U.S." does.


def has_stop(text: str) -> bool:
    """Tell whether a text ends with a sign that can end a sentence, or with one and closing marks."""
    return _END.search(text) is not None


def as_paragraph(sentences: Iterable[str]) -> str:
    """Join sentences by spaces, which Chinese and Japanese do without."""
    return _AFTER_WIDE_STOP.sub("", " ".join(sentences))
