"""Scores any subset of a split's images, for bootstrap confidence intervals and for scores by scene."""

from collections.abc import Iterator, Sequence

import numpy as np

from modcap.metrics.overlap import bleu, bleu_counts, cider_by_image, rouge_by_image
from modcap.metrics.scorers import tokenized

_RESAMPLES = 1000


class ImageScores:
    """Holds what each image adds to BLEU, ROUGE-L and CIDEr. CIDEr's n-gram weights stay those of the whole split."""

    def __init__(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        wanted, said = tokenized(predictions, references)
        self.cider = cider_by_image(wanted, said)
        self._table = np.column_stack([bleu_counts(wanted, said), rouge_by_image(wanted, said), self.cider])

    def of(self, weights: np.ndarray) -> dict[str, float]:
        """Give the scores when each image counts ``weights`` times."""
        totals = weights @ self._table
        rouge, cider = totals[-2:] / weights.sum()
        return bleu(totals[:-2]) | {"ROUGE_L": float(rouge), "CIDEr": float(cider)}

    def resampled(self) -> dict[str, np.ndarray]:
        """Give each score on bootstrap samples of the images. Any two systems on one split get the same samples."""
        samples = [self.of(weights) for weights in _resamples(len(self._table))]
        return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Give each score's 95 % percentile interval."""
        return {name: _percentile_interval(values) for name, values in self.resampled().items()}


def interval_of_mean(values: np.ndarray) -> tuple[float, float]:
    """Give the 95 % percentile interval of a score that is the mean of the images' ``values``."""
    return _percentile_interval(np.array([weights @ values for weights in _resamples(len(values))]) / len(values))


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Give the p-value of a two-sided paired bootstrap test, from two systems' scores on the same resamples."""
    rarer = min((first <= second).sum(), (first >= second).sum())
    return min(1.0, float(2 * (rarer + 1) / (len(first) + 1)))


def _percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def _resamples(images: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for _ in range(_RESAMPLES):
        yield np.bincount(rng.integers(images, size=images), minlength=images)
