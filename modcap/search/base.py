"""The search contract, and the rules on which tokens may come next, for words and for subwords.

Each rule for subwords changes ``scores``, ``(rows, vocabulary)``, in place. None reads a value from the device. Those
that go by spelling take ``captions``, the bytes of each row's words, which a step fetches once for all rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from modcap.models.decoders.base import Decoder
from modcap.structures import Visual
from modcap.text.sentences import ends_sentence
from modcap.text.subwords import Pieces, bare
from modcap.text.vocabulary import END, PAD, START, UNKNOWN, Vocabulary, before_end
from modcap.utils.devices import send

USUAL_LENGTH, MAX_LENGTH = 30, 200
# A word that is spelt byte by byte takes many tokens. Past this many a caption ends, whatever its words.
_TOKENS_PER_WORD, _SPARE_TOKENS = 12, 24
# From half its allowed length, a sentence ends once a full stop has this probability. The bar falls to the cube of it.
_WILLING_TO_STOP = 0.02


class Hypotheses(NamedTuple):
    """Each image's captions, best first.

    Attributes:
        tokens: ``(images, captions, length)``: the caption's, the end token, then padding.
        log_probs: ``(images, captions)``, of the tokens and the end token; ``-inf`` where there is no caption.
    """

    tokens: Tensor
    log_probs: Tensor


class Search(ABC):
    """Base of the searches.

    Args:
        max_length: A caption that reaches this many words is ended there.
        min_length: A caption cannot end with fewer words.
        no_repeat_ngram: No run of this many words occurs twice in a caption; 0 allows any.
        vocabulary: The model's, which is supplied. Without one, every token is a word.
        prefix: Every caption begins with this text.
        one_sentence: End a caption with its first sentence, and close one that nears ``max_length`` at the first place
            where the model would. It needs a vocabulary with punctuation.
        sentences: The fewest and the most sentences of a longer caption, in place of ``one_sentence``. It ends only
            between two, and so leaves out one that ``max_length`` cuts short. It needs such a vocabulary too.

    Attributes:
        max_tokens: The most tokens that a caption has before its end token.
    """

    def __init__(
        self,
        max_length: int = USUAL_LENGTH,
        min_length: int = 1,
        no_repeat_ngram: int = 0,
        vocabulary: Vocabulary | None = None,
        prefix: str = "",
        one_sentence: bool = False,
        sentences: Sequence[int] = (),
    ) -> None:
        if not 1 <= min_length <= max_length <= MAX_LENGTH:
            raise ValueError(
                f"expected 1 <= min_length <= max_length <= {MAX_LENGTH}, not {min_length} and {max_length}."
            )
        if no_repeat_ngram < 0:
            raise ValueError("no_repeat_ngram cannot be negative.")
        if sentences and (one_sentence or len(sentences) != 2 or not 1 <= sentences[0] <= sentences[1]):
            raise ValueError(f"expected sentences = (fewest, most), from 1 and without one_sentence, not {sentences}.")
        self.max_length, self.min_length, self.no_repeat_ngram = max_length, min_length, no_repeat_ngram
        self.vocabulary, self.prefix, self.one_sentence, self.sentences = vocabulary, prefix, one_sentence, sentences
        self._pieces = vocabulary._piece_tables if vocabulary else None
        self.max_tokens = max_length if self._pieces is None else _TOKENS_PER_WORD * max_length + _SPARE_TOKENS
        self._prefix = vocabulary.encode(prefix) if vocabulary else []
        if vocabulary and UNKNOWN in self._prefix:
            raise ValueError(f'the prefix "{prefix}" has a word that the model does not know. Choose another.')
        prefix_words = len(vocabulary.word_spans(self._prefix)) if vocabulary else 0
        if prefix_words > max_length or len(self._prefix) > self.max_tokens:
            raise ValueError(f"the prefix is longer than max_length, which is {max_length} words.")

    @abstractmethod
    def __call__(self, decoder: Decoder, visual: Visual) -> Hypotheses:
        """Caption the encoded ``visual``."""

    def allowed(self, log_probs: Tensor, words: Tensor) -> Tensor:
        """Give ``log_probs``, ``(rows, vocabulary)``, with ``-inf`` for each token that may not come next.

        ``words`` are the tokens so far, ``(rows, length)``. The limits count words, whatever the tokens are.
        """
        length = words.shape[1]
        if length < len(self._prefix):
            return _only(self._prefix[length], log_probs)
        if length == self.max_tokens:
            return _only(END, log_probs)
        scores = log_probs.clone()
        if self._pieces is None:
            self._apply_word_rules(scores, words)
            return scores
        _limit_length(scores, words, self._pieces, self.min_length, self.max_length)
        if not (self.no_repeat_ngram or self.one_sentence or self.sentences):
            return scores
        captions = [self._pieces.words(own) for own in words.tolist()]
        if self.no_repeat_ngram:
            _forbid_repeats(scores, captions, self._pieces, self.no_repeat_ngram)
        if self.one_sentence:
            _end_with_the_sentence(scores, log_probs, captions, self._pieces, self.min_length, self.max_length)
        if self.sentences:
            _end_between_sentences(scores, log_probs, captions, self._pieces, self.sentences, self.max_length)
        return scores

    def in_whole_sentences(self, tokens: list[int], log_prob: float) -> tuple[list[int], float]:
        """Take an unfinished last sentence off a caption of several ``sentences``, with its share of ``log_prob``."""
        if self._pieces is None:
            return tokens, log_prob
        tokens = list(before_end(tokens))
        spans, words = self._pieces.spans(tokens), self._pieces.words(tokens)
        kept = max((count for count, word in enumerate(words, 1) if _ends_sentence(word)), default=0)
        end = spans[kept - 1].stop if kept else 0
        return [*tokens[:end], END], log_prob * (kept + 1) / (len(words) + 1)

    def _apply_word_rules(self, scores: Tensor, words: Tensor) -> None:
        length, n = words.shape[1], self.no_repeat_ngram
        if 0 < n <= length:
            ngrams = words.unfold(1, n, 1)
            repeats = (ngrams[..., :-1] == words[:, None, length - n + 1 :]).all(dim=-1) & (ngrams[..., -1] != END)
            scores.scatter_(1, ngrams[..., -1].where(repeats, PAD), -torch.inf)
        scores[:, PAD] = scores[:, START] = scores[:, UNKNOWN] = -torch.inf
        if length < self.min_length:
            scores[:, END] = -torch.inf

    def count_words(self, tokens: Tensor) -> Tensor | int:
        """Count the words in each of some unfinished captions, ``(..., length)``."""
        return tokens.shape[-1] if self._pieces is None else self._pieces.word_starts(tokens).sum(dim=-1)


def length_for(captions: Iterable[str], vocabulary: Vocabulary, at_least: int) -> int:
    """Give a ``max_length`` that cuts none of ``captions`` short, with a quarter to spare where ``at_least`` would."""
    longest = 0
    for caption in set(captions):
        if len(tokens := vocabulary.encode(caption)) > max(longest, at_least):  # A word has one token or more.
            longest = max(longest, len(vocabulary.word_spans(tokens)), math.ceil(len(tokens) / _TOKENS_PER_WORD))
    return at_least if longest <= at_least else min(MAX_LENGTH, longest + longest // 4)


def needs_embedding(search: object) -> bool:
    """Tell whether a search, or its class, asks for ``Visual.embedding`` by setting ``needs_embedding = True``."""
    return getattr(search, "needs_embedding", False)


def needs_regression(search: object) -> bool:
    """Tell whether a search, or its class, asks for a ``regression`` and ``Visual.summary``."""
    return getattr(search, "needs_regression", False)


def _only(token: int, log_probs: Tensor) -> Tensor:
    scores = torch.full_like(log_probs, -torch.inf)
    scores[:, token] = log_probs[:, token]
    return scores


def _limit_length(scores: Tensor, tokens: Tensor, pieces: Pieces, min_length: int, max_length: int) -> None:
    """Forbid ending too soon, a word too many, and white space other than one space between two words."""
    words, tables = pieces.word_starts(tokens).sum(dim=1), pieces.on(scores.device)
    unfinished = tables.is_space[tokens[:, -1:]].any(dim=1)
    one_too_many = tables.begins_word & (words >= max_length)[:, None]
    forbidden = tables.unspeakable | torch.where(unfinished[:, None], tables.has_space, one_too_many)
    forbidden[:, END] = unfinished | (words < min_length)
    scores.masked_fill_(forbidden, -torch.inf)


def _forbid_repeats(scores: Tensor, captions: list[list[bytes]], pieces: Pieces, n: int) -> None:
    """Forbid each token that would complete a run of ``n`` words that the caption has already."""
    places = [(row, token) for row, words in enumerate(captions) for token in _repeating_tokens(words, pieces, n)]
    if places:
        rows, tokens = send(torch.tensor(places), scores.device).unbind(dim=1)
        scores[rows, tokens] = scores.new_full((), -torch.inf)  # A plain number would be copied, with a wait.


def _repeating_tokens(caption: list[bytes], pieces: Pieces, n: int) -> list[int]:
    words, tokens = [bare(word) for word in caption], []
    for word in _followers(words, n):
        tokens += pieces.spelling(word, new_word=True)
    for word in _followers(words[:-1], n):
        if word.startswith(words[-1]) and word != words[-1]:
            tokens += pieces.spelling(word.removeprefix(words[-1]), new_word=False)
            if not words[-1]:  # After a space alone, a sign of a script without spaces continues the word too.
                tokens += pieces.spelling(word, new_word=True)
    return tokens


def _followers(words: list[bytes], n: int) -> set[bytes]:
    """Find the words that have followed the last ``n - 1`` before. Punctuation alone is no word."""
    words = [word for word in words if word]
    context = words[len(words) - n + 1 :]
    return {words[start + n - 1] for start in range(len(words) - n + 1) if words[start : start + n - 1] == context}


def _end_with_the_sentence(
    scores: Tensor, log_probs: Tensor, captions: list[list[bytes]], pieces: Pieces, min_length: int, max_length: int
) -> None:
    """End after the first sentence. Keep a short one open, and close a long one where the model is willing to."""
    tables = pieces.on(scores.device)
    column = partial(_column, device=scores.device)
    short = [len(words) < min_length for words in captions]
    whole = [len(words) >= min_length and _ends_sentence(words[-1]) for words in captions]
    lateness = [2 * len(words) / max_length - 1 for words in captions]
    may_end = ~(column(short) | scores[:, END, None].isinf())
    if any(short):
        scores.masked_fill_(column(short) & tables.is_full_stop, -torch.inf)
    if any(whole):
        over = may_end & column(whole)
        # Starting another sentence is one more way for the model to say that this one is over.
        ending = log_probs.index_select(1, tables.after_a_word).logsumexp(dim=1)
        scores.masked_fill_(over & (tables.has_space | tables.unspeakable), -torch.inf)
        scores[:, END] = ending.where(over[:, 0], scores[:, END])
    if max(lateness) >= 0:
        bars = [(1 + 2 * own) * math.log(_WILLING_TO_STOP) if own >= 0 else math.inf for own in lateness]
        willing = scores.where(tables.is_full_stop, -torch.inf).amax(dim=1, keepdim=True) > column(bars)
        closes = may_end & ~column(whole) & (willing | column([own == 1 for own in lateness]))
        scores.masked_fill_(closes & ~tables.is_full_stop, -torch.inf)


def _end_between_sentences(
    scores: Tensor,
    log_probs: Tensor,
    captions: list[list[bytes]],
    pieces: Pieces,
    sentences: Sequence[int],
    max_length: int,
) -> None:
    """Allow the end only after the fewest sentences, and force it after the most, or at the last word allowed."""
    tables, (fewest, most) = pieces.on(scores.device), sentences
    column = partial(_column, device=scores.device)
    counts = [sum(map(_ends_sentence, words)) if words and _ends_sentence(words[-1]) else 0 for words in captions]
    may_end = ~scores[:, END, None].isinf()  # By the rule on the fewest words.
    is_full = column([len(words) >= max_length for words in captions])
    over = may_end & (is_full | column([count >= most for count in counts]))
    enough = may_end & column([count >= fewest for count in counts])
    # The end stands in for all that is forbidden there: a new paragraph, and once the caption is over, a new word.
    breaks = log_probs.masked_fill(~tables.unspeakable, -torch.inf).logsumexp(dim=1, keepdim=True)
    anything = log_probs.index_select(1, tables.after_a_word).logsumexp(dim=1, keepdim=True)
    scores.masked_fill_(over & tables.begins_word, -torch.inf)
    scores[:, END, None] = anything.where(over, breaks.where(enough, -torch.inf))


def _column(values: list[bool] | list[float], device: torch.device) -> Tensor:
    return send(torch.tensor(values), device)[:, None]


def _ends_sentence(word: bytes) -> bool:
    return ends_sentence(word.decode(errors="ignore"))
