"""Scores any subset of a split's images, for bootstrap confidence intervals and for scores by scene."""

from collections.abc import Iterator, Sequence

import numpy as np

from modcap.metrics.overlap import bleu, bleu_counts, cider_by_image, rouge_by_image
from modcap.metrics.scorers import tokenized

_RESAMPLES = 1000
_FEWEST_GROUPS = 5
Groups = Sequence[str | None]  # Each image's, by --group-by.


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

    def resampled(self, groups: Groups = ()) -> dict[str, np.ndarray]:
        """Give each score on bootstrap samples of the images. Any two systems on one split get the same samples."""
        samples = [self.of(weights) for weights in _resamples(len(self._table), groups)]
        return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}

    def intervals(self, groups: Groups = ()) -> dict[str, tuple[float, float]]:
        """Give each score's 95 % percentile interval."""
        return {name: _percentile_interval(values) for name, values in self.resampled(groups).items()}


def interval_of_mean(values: np.ndarray, groups: Groups = ()) -> tuple[float, float]:
    """Give the 95 % percentile interval of a score that is the mean of the images' ``values``."""
    means = [np.average(values, weights=weights) for weights in _resamples(len(values), groups)]
    return _percentile_interval(np.array(means))


def paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Give the p-value of a two-sided paired bootstrap test, from two systems' scores on the same resamples."""
    rarer = min((first <= second).sum(), (first >= second).sum())
    return min(1.0, float(2 * (rarer + 1) / (len(first) + 1)))


def _percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def has_too_few_groups(groups: Groups) -> bool:
    """Tell whether the images are in groups, but in too few for a bootstrap of those."""
    return any(groups) and len(set(groups)) < min(_FEWEST_GROUPS, len(groups))


def _resamples(images: int, groups: Groups) -> Iterator[np.ndarray]:
    """Give how often each image is drawn in each sample. A group is drawn whole, as its images are alike."""
    units = np.arange(images)
    if any(groups) and not has_too_few_groups(groups):
        numbers: dict[str | int, int] = {}
        units = np.array([numbers.setdefault(group or image, len(numbers)) for image, group in enumerate(groups)])
    rng, count = np.random.default_rng(0), units.max() + 1
    for _ in range(_RESAMPLES):
        yield np.bincount(rng.integers(count, size=count), minlength=count)[units]
