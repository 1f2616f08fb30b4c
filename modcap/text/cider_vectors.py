"""CIDEr-D as a dot product of sparse vectors, which makes it linear in the references.

Clipping is a sum, as ``min(a, b)`` counts the ``t`` for which an n-gram occurs at least ``t`` times in both captions.
The penalty on length is a factor for each length that a reference has. So a column is an n-gram, a ``t`` and a length.
"""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modcap.text.cider import ORDERS, SIGMA, DocumentFrequency
from modcap.text.scored_words import ScoredWords
from modcap.text.vocabulary import PAD

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class _Terms(NamedTuple):
    """One entry for each occurrence of an n-gram in some captions.

    Attributes:
        caption: The number of its caption.
        key: A 64-bit hash of the n-gram and of which occurrence in the caption this is.
        weight: Its IDF, over the norm of the caption's TF-IDF vector of that order.
        count: How often the caption has the n-gram.
    """

    caption: np.ndarray
    key: np.ndarray
    weight: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


class CiderVectors:
    """Vectors such that ``of_images[i] @ of_candidates([text])[0]`` is the CIDEr-D of ``text`` for image ``i``.

    Args:
        references: Each image's captions. They are also the corpus that weighs the n-grams.
        least_idf: The least weight of an n-gram. In CIDEr-D, one that every image has weighs 0.

    Attributes:
        of_images: ``(images, columns)``, the mean of each image's references.
        words: Numbers the scorer's words.
        frequency: The document frequency of the n-grams of those numbers.
    """

    def __init__(self, references: Sequence[Sequence[str]], least_idf: float = 0.0) -> None:
        self.words, self._least_idf = ScoredWords(None), least_idf
        place = {text: number for number, text in enumerate(dict.fromkeys(chain(*references)))}
        captions = self._numbered(list(place))
        self.frequency = DocumentFrequency(
            [np.concatenate([captions[place[text]] for text in own]) for own in references]
        )
        terms, lengths = self._terms(captions), _lengths(captions)
        self._keys, key_numbers = np.unique(terms.key, return_inverse=True)
        span = lengths.max() + 1
        pairs, columns = np.unique(key_numbers * span + lengths[terms.caption], return_inverse=True)
        self._column_lengths = pairs % span
        self._columns_of_keys = _sparse(1.0, pairs // span, np.arange(len(pairs)), (len(self._keys), len(pairs)))

        of_captions = _sparse(terms.weight * terms.count, terms.caption, columns, (len(place), len(pairs)))
        sizes = np.array([len(own) for own in references])
        images = np.arange(len(references)).repeat(sizes)
        used = np.array([place[text] for text in chain(*references)])
        self.of_images = _sparse(1 / sizes[images], images, used, (len(references), len(place))) @ of_captions

    def of_candidates(self, texts: Sequence[str]) -> "csr_array":
        """Give the vectors ``(texts, columns)`` of any captions. N-grams that no reference has need no column."""
        captions = self._numbered(texts)
        terms = self._terms(captions)
        places = self._keys.searchsorted(terms.key).clip(max=len(self._keys) - 1)
        known = self._keys[places] == terms.key
        by_key = _sparse(terms.weight[known], terms.caption[known], places[known], (len(texts), len(self._keys)))
        vectors = by_key @ self._columns_of_keys
        gaps = _lengths(captions).repeat(np.diff(vectors.indptr)) - self._column_lengths[vectors.indices]
        vectors.data *= 10 / ORDERS * np.exp(-(gaps**2) / (2 * SIGMA**2), dtype=np.float32)
        return vectors

    def _numbered(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Give each text's words, then padding."""
        return [self.words.of_texts([text])[0] for text in texts]

    def _terms(self, captions: Sequence[np.ndarray]) -> _Terms:
        """List the n-grams of every order. All captions are laid end to end, where padding parts them."""
        words = np.concatenate(captions)
        owners = np.arange(len(captions), dtype=np.int32).repeat([len(caption) for caption in captions])
        hashes, is_real, orders = np.zeros(len(words), np.uint64), np.ones(len(words), bool), []
        for n, idf in enumerate(self.frequency.weights(words)):
            hashes = _hashed(hashes[: len(idf)], words[n:])
            is_real = is_real[: len(idf)] & (words[n:] != PAD)
            places = np.flatnonzero(is_real)
            places = places[np.lexsort((hashes[places], owners[places]))]  # A caption's equal n-grams are side by side.
            in_caption = _hashed(hashes[places], owners[places])
            _, first, run, counts = np.unique(in_caption, return_index=True, return_inverse=True, return_counts=True)
            occurrence, count = np.arange(len(places)) - first[run], counts[run]
            own_idf = idf[places].clip(min=self._least_idf)
            norms = np.sqrt(np.bincount(owners[places], own_idf**2 * count))
            weight = own_idf / np.maximum(norms[owners[places]], 1e-300)
            orders.append(_Terms(owners[places], _hashed(hashes[places], -1 - occurrence), weight, count))
        return _Terms(*map(np.concatenate, zip(*orders, strict=True)))


def _hashed(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Mix one more number into each hash."""
    mixed = (hashes + numbers.astype(np.uint64)) * _HASH_FACTOR
    return mixed ^ (mixed >> np.uint64(29))


def _lengths(captions: Sequence[np.ndarray]) -> np.ndarray:
    """Count each caption's bigrams, which pycocoevalcap takes as its length."""
    return np.array([max(np.count_nonzero(caption != PAD) - 1, 0) for caption in captions])


def _sparse(values: np.ndarray | float, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "csr_array":
    from scipy.sparse import csr_array  # Every model imports this module, and few need SciPy.

    return csr_array((np.broadcast_to(values, rows.shape).astype(np.float32), (rows, columns)), shape)
