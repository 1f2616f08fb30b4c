"""Computes CIDEr-D on numbered words, for the metric, the reward, the consensus search and the neighbours baseline.

Captions are ``(..., length)``, padded at their ends, and at least ``ORDERS`` long. What is computed for each position
is ``(positions, ...)``: captions are short and many, so this way round the inner loops are long enough to vectorise.
It needs no torch, so scoring does not import it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from modcap.text.vocabulary import PAD

ORDERS = 4
SIGMA = 6.0  # Of the penalty on a difference in length.
_MOST_WORDS = 2**31


class DocumentFrequency:
    """A table of the n-grams in a corpus, with the inverse document frequency (IDF) of each.

    An n-gram that one image has weighs as much as one that none has. Most are such, and the table leaves them out.

    Args:
        references: Each image's captions, ``(captions, length)`` or one after the other. Each ends in padding.
    """

    def __init__(self, references: Sequence[np.ndarray]) -> None:
        unseen = math.log(len(references))
        self.keys: list[np.ndarray] = []
        self.idf: list[np.ndarray] = []
        words = np.concatenate([captions.ravel() for captions in references], dtype=np.int32)
        image = np.arange(len(references), dtype=np.int32).repeat([captions.size for captions in references])
        # Padding ends every caption, so no n-gram that goes on from `starts` runs into the next one.
        starts, rows = np.arange(len(words), dtype=np.int32), np.zeros_like(words)
        for n in range(ORDERS):
            going_on = (rows >= 0) & (words[starts + n] != PAD)
            starts = starts[going_on]
            keys, images_with, rows = _shared(_ngram_keys(rows[going_on], words[starts + n]), image[starts])
            # A last key above all others gives every search a row to land on, and stands for the n-grams left out.
            self.keys.append(np.append(keys, 2**62))
            self.idf.append(np.append(unseen - np.log(images_with), unseen))

    def weights(self, words: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, for each order, the IDF of the n-gram at each position of ``words``, ``(length, ...)``."""
        rows = np.zeros(words.shape, np.int64)
        for n, (keys, idf) in enumerate(zip(self.keys, self.idf, strict=True)):
            # Searching is most of the time, so it is spared padding and n-grams whose start is not in the table.
            last, prefixes = words[n:], rows[: len(words) - n]
            sought = np.flatnonzero((prefixes >= 0) & (last != PAD))
            wanted = _ngram_keys(prefixes.take(sought), last.take(sought))
            order = wanted.argsort()  # In order, a search starts where the last one ended.
            wanted, rows = wanted[order], np.full(last.shape, -1)
            found = keys.searchsorted(wanted)
            rows.put(sought[order], np.where(keys[found] == wanted, found, -1))
            yield idf[rows]


class Terms(NamedTuple):
    """The TF-IDF vectors of some captions, for n-grams of one order.

    Attributes:
        idf: ``(positions, ...)``, the weight of the n-gram at each position; 0 where it reaches into padding.
        count: ``(positions, ...)``, how often its caption has that n-gram.
        norm: ``(...)``, the length of each caption's vector.
    """

    idf: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    norm: np.ndarray


def tf_idf(captions: np.ndarray, frequency: DocumentFrequency | None) -> list[Terms]:
    """Compute the TF-IDF terms of each order. Without a corpus, all n-grams weigh the same."""
    words = np.ascontiguousarray(np.moveaxis(captions, -1, 0))
    weights = [(words[n:] != PAD).astype(float) for n in range(ORDERS)]
    if frequency is not None:
        weights = [real * idf for real, idf in zip(weights, frequency.weights(words), strict=True)]
    counted = zip(weights, occurrences(captions, captions), strict=True)
    return [Terms(idf, count, np.sqrt((idf**2 * count).sum(axis=0))) for idf, count in counted]


def norms(captions: np.ndarray, frequency: DocumentFrequency | None) -> np.ndarray:
    """Give the lengths of the captions' TF-IDF vectors, ``(..., ORDERS)``."""
    return np.stack([terms.norm for terms in tf_idf(captions, frequency)], axis=-1)


def cider_d(
    candidates: np.ndarray, references: np.ndarray, reference_norms: np.ndarray, frequency: DocumentFrequency | None
) -> np.ndarray:
    """Compute CIDEr-D, from 0 to 10, of each of ``candidates`` against the reference that it broadcasts with.

    Both have as many axes. ``reference_norms`` are ``norms(references, frequency)``, which a caller may keep.
    """
    similarity = np.zeros(())
    orders = zip(tf_idf(candidates, frequency), occurrences(candidates, references), strict=True)
    for n, ((idf, count, norm), found) in enumerate(orders):
        # A sum over positions meets an n-gram `count` times, and the formula only once.
        overlap = (idf**2 / count * np.minimum(count, found) * found).sum(axis=0)
        similarity = similarity + overlap / np.maximum(norm * reference_norms[..., n], 1e-300)
    # pycocoevalcap takes the number of bigrams as a caption's length.
    length, reference_length = (np.maximum((x != PAD).sum(axis=-1) - 1, 0) for x in (candidates, references))
    return 10 / ORDERS * similarity * np.exp(-((length - reference_length) ** 2) / (2 * SIGMA**2))


def same_words(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Mark where captions that broadcast have the same word or padding: ``(left positions, right positions, ...)``."""
    pairs = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])

    def spread(captions: np.ndarray) -> np.ndarray:
        words = np.moveaxis(captions, -1, 0)
        return np.ascontiguousarray(np.broadcast_to(words, (len(words), *pairs)), np.int32)

    return spread(left)[:, None] == spread(right)


def occurrences(left: np.ndarray, right: np.ndarray) -> Iterator[np.ndarray]:
    """Count, for each order, how often the n-gram at each position of ``left`` occurs in ``right``."""
    same_word = same = same_words(left, right).view(np.uint8)
    for n in range(ORDERS):
        if n:
            same = same[:-1, :-1] & same_word[n:, n:]
        yield same.sum(axis=1, dtype=np.min_scalar_type(right.shape[-1]))


def ngram_numbers(captions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each order, a number for the n-gram at each position, which equal n-grams share."""
    words = np.moveaxis(captions, -1, 0)
    numbers = np.zeros_like(words)
    for n in range(ORDERS):
        keys = _ngram_keys(numbers[: len(words) - n], words[n:])
        numbers = _distinct(keys.ravel())[1].reshape(keys.shape)
        yield numbers


def _ngram_keys(prefixes: np.ndarray, last_words: np.ndarray) -> np.ndarray:
    """Make one number for each n-gram, from the number of its first n - 1 words, and its last word."""
    return prefixes.astype(np.int64) * _MOST_WORDS + last_words


def _shared(keys: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the sorted keys that several images have, how many have each, and each of ``keys``' place there, or -1."""
    distinct, numbers = _distinct(keys)
    pairs = _ngram_keys(numbers, images)
    pairs.sort()
    images_with = np.bincount(pairs[_run_starts(pairs)] // _MOST_WORDS, minlength=len(distinct))
    shared = images_with > 1
    return distinct[shared], images_with[shared], np.where(shared, shared.cumsum(dtype=np.int32) - 1, -1)[numbers]


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``np.unique(keys, return_inverse=True)``, in less memory."""
    order = keys.argsort()
    keys, numbers = keys[order], np.empty(len(keys), np.int32)
    starts = _run_starts(keys)
    numbers[order] = starts.cumsum(dtype=np.int32) - 1
    return keys[starts], numbers


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Mark where a value differs from the one before it."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts
