"""Computes BLEU, ROUGE-L and CIDEr-D for each image, a block of images at a time. They equal pycocoevalcap's."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modcap.metrics.java import Captions
from modcap.text.cider import ORDERS, DocumentFrequency, cider_d, norms, occurrences, same_words
from modcap.text.vocabulary import PAD

_WORD_PAIRS = 2**21  # In a block. Scoring compares every word of a caption with every word of another.
BLEU_SCORES = tuple(f"Bleu_{n}" for n in range(1, ORDERS + 1))
_BETA = 1.2  # How much more ROUGE-L weighs recall than precision.


class Block(NamedTuple):
    """Holds the captions of images that have equally many references, to be scored at once.

    Attributes:
        images: ``(images,)``, their places in the split.
        predictions: ``(1, images, length)``, padded.
        references: ``(references, images, length)``, padded.
    """

    images: np.ndarray
    predictions: np.ndarray
    references: np.ndarray


class _Numbered(NamedTuple):
    """Holds captions as numbered words in one array, with one padding after each."""

    words: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, captions: Iterable[str], numbers: dict[str, int]) -> "_Numbered":
        ended = itertools.chain.from_iterable([*caption.split(), ""] for caption in captions)
        words = np.fromiter(map(numbers.__getitem__, ended), np.int32)
        ends = np.flatnonzero(words == PAD)
        lengths = np.diff(ends, prepend=-1) - 1
        return cls(words, ends - lengths, lengths)

    def padded(self, captions: np.ndarray) -> np.ndarray:
        """Give the captions at these places, padded to ``(*captions.shape, length)``."""
        starts, lengths = self.starts[captions][..., None], self.lengths[captions][..., None]
        return self.words[starts + np.minimum(np.arange(max(ORDERS, lengths.max())), lengths)]


class Blocks:
    """Cuts a split into blocks. Images of like lengths share one, so that a long caption pads no short ones."""

    def __init__(self, references: Captions, predictions: Captions) -> None:
        numbers = defaultdict(itertools.count(PAD + 1).__next__, {"": PAD})
        self._references = _Numbered.of(itertools.chain.from_iterable(references.values()), numbers)
        self._predictions = _Numbered.of((predictions[key][0] for key in references), numbers)
        self._counts = np.fromiter(map(len, references.values()), int)
        self._firsts = self._counts.cumsum() - self._counts

    def references(self) -> list[np.ndarray]:
        """Give each image's references, one after the other."""
        return np.split(self._references.words, self._references.starts[self._firsts[1:]])

    def __iter__(self) -> Iterator[Block]:
        longest = np.maximum(np.maximum.reduceat(self._references.lengths, self._firsts), self._predictions.lengths)
        order = np.lexsort((longest, self._counts))
        changes = np.flatnonzero(np.diff(longest[order]) | np.diff(self._counts[order])) + 1
        for alike in np.split(order, changes):
            references, length = self._counts[alike[0]], max(ORDERS, longest[alike[0]])
            size = max(1, _WORD_PAIRS // (references * length**2))
            for images in np.split(alike, range(size, len(alike), size)):
                own = self._firsts[images] + np.arange(references)[:, None]
                yield Block(images, self._predictions.padded(images[None]), self._references.padded(own))


class References(dict[int, list[str]]):
    """Tokenised references that keep their ``Blocks`` with ``predictions``, so that scorers number the words once."""

    def __init__(self, references: Captions, predictions: Captions) -> None:
        super().__init__(references)
        self.predictions = predictions

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self, self.predictions)


def bleu_counts(references: Captions, predictions: Captions) -> np.ndarray:
    """Count what BLEU needs of each image, ``(images, 10)``.

    The columns are the matched n-grams of each order, all n-grams of each, the length, and the closest reference's.
    """
    return _by_image(_bleu_counts, _blocks_of(references, predictions))


def bleu(totals: np.ndarray) -> dict[str, float]:
    """Compute BLEU-1 to 4 from a sum of ``bleu_counts`` over images."""
    return {name: float(values[0]) for name, values in bleu_by_row(totals[None]).items()}


def bleu_by_row(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute BLEU-1 to 4 for each row of ``bleu_counts``."""
    # pycocoevalcap's small terms, which keep the quotients defined.
    matched, said, length, wanted_length = np.split(counts, [ORDERS, 2 * ORDERS, 2 * ORDERS + 1], axis=1)
    brevity = np.exp(np.minimum(0, 1 - (wanted_length + 1e-9) / (length + 1e-15)))
    scores = np.cumprod((matched + 1e-15) / (said + 1e-9), axis=1) ** (1 / np.arange(1, ORDERS + 1)) * brevity
    return dict(zip(BLEU_SCORES, scores.T, strict=True))


def rouge_by_image(references: Captions, predictions: Captions) -> np.ndarray:
    """Compute ROUGE-L. An empty prediction scores 0, where pycocoevalcap gives it 1 for a reference with no word."""
    return _by_image(_rouge, _blocks_of(references, predictions))


def cider_by_image(references: Captions, predictions: Captions) -> np.ndarray:
    """Compute CIDEr-D, with the n-grams weighed by their rarity among these references."""
    blocks = _blocks_of(references, predictions)
    frequency = DocumentFrequency(blocks.references())

    def mean_over_references(block: Block) -> np.ndarray:
        return cider_d(block.predictions, block.references, norms(block.references, frequency), frequency).mean(axis=0)

    return _by_image(mean_over_references, blocks)


def _blocks_of(references: Captions, predictions: Captions) -> Blocks:
    if isinstance(references, References) and references.predictions is predictions:
        return references.blocks
    return Blocks(references, predictions)


def _by_image(score: Callable[[Block], np.ndarray], blocks: Blocks) -> np.ndarray:
    """Score every block, and put the scores in the images' own order."""
    images, scores = zip(*((block.images, score(block)) for block in blocks), strict=True)
    return np.concatenate(scores)[np.concatenate(images).argsort()]


def _lengths(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Count the words of the predictions, ``(images,)``, and of the references, ``(references, images)``."""
    return (block.predictions[0] != PAD).sum(axis=-1), (block.references != PAD).sum(axis=-1)


def _bleu_counts(block: Block) -> np.ndarray:
    _, said, wanted = block
    length, reference_lengths = _lengths(block)
    matched = []
    for n, (count, found) in enumerate(zip(occurrences(said, said), occurrences(said, wanted), strict=True)):
        # A sum over positions meets an n-gram `count` times, and the formula only once.
        clipped = np.minimum(count[:, 0], found.max(axis=1)) / count[:, 0]
        matched.append((clipped * (said[0].T[n:] != PAD)).sum(axis=0).round())
    in_order = np.sort(reference_lengths, axis=0)  # Of two that are as close, the shorter counts.
    closest = np.take_along_axis(in_order, abs(in_order - length).argmin(axis=0)[None], axis=0)[0]
    return np.column_stack([*matched, *(np.maximum(length - n, 0) for n in range(ORDERS)), length, closest])


def _rouge(block: Block) -> np.ndarray:
    common = _longest_common_subsequence(block)
    length, reference_lengths = _lengths(block)
    precision = common.max(axis=0) / np.maximum(length, 1)
    recall = (common / np.maximum(reference_lengths, 1)).max(axis=0)
    return (1 + _BETA**2) * precision * recall / np.maximum(recall + _BETA**2 * precision, 1e-300)


def _longest_common_subsequence(block: Block) -> np.ndarray:
    """Give the length of the longest common subsequence with each reference, ``(references, images)``."""
    same = same_words(block.predictions, block.references) & np.moveaxis(block.references != PAD, -1, 0)
    # Entry j is for the first j words of the reference, and the prediction's words so far.
    longest = np.zeros((same.shape[1] + 1, *same.shape[2:]), np.int32)
    for matches in same:
        longest[1:] = np.maximum(longest[1:], longest[:-1] + matches)
        np.maximum.accumulate(longest, axis=0, out=longest)
    return longest[-1]
