import numpy as np
import pytest

from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.metrics.scorers import Scorer, diversity


@pytest.fixture
def pairs(scenes):
    said = [record.captions[0][: 15 + 7 * (record.id % 5)] for record in scenes.train]
    return said, [record.captions[1:] for record in scenes.train]


def test_weighted_scores_are_pycocoevalcaps_on_that_sample(pairs):
    scores = ImageScores(*pairs)
    assert scores.of(np.ones(49)) == pytest.approx(Scorer(["BLEU", "ROUGE_L", "CIDEr"])(*pairs))
    sample = [0, 3, 3, 3, 7, 20]
    expected = Scorer(["BLEU", "ROUGE_L"])(*([part[n] for n in sample] for part in pairs))
    assert scores.of(np.bincount(sample, minlength=49)) == pytest.approx(
        expected | {"CIDEr": scores.cider[sample].mean()}
    )


def test_the_interval_of_a_mean_is_near_two_standard_errors(pairs):
    scores = ImageScores(*pairs)
    mean, error = scores.cider.mean(), scores.cider.std() / 7
    assert scores.intervals()["CIDEr"] == pytest.approx((mean - 1.96 * error, mean + 1.96 * error), abs=error / 3)


def test_diversity():
    assert diversity(["a boat", "a boat", "two boats", "a car"], ["A boat."]) == {"distinct": 0.75, "novel": 0.5}


def test_an_empty_prediction_scores_nothing_even_against_a_reference_with_no_word():
    said, wanted = ["", "?"], [["a boat", "..."], ["-"]]
    assert set(Scorer(["BLEU", "ROUGE_L", "CIDEr"])(said, wanted).values()) == {0}
    assert set(ImageScores(said, wanted).intervals().values()) == {(0, 0)}


def test_copies_in_one_group_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=30)
    copies, groups = values.repeat(16), [f"site {n}" for n in np.arange(30).repeat(16)]
    assert interval_of_mean(copies, groups) == pytest.approx(interval_of_mean(values))
    assert np.ptp(interval_of_mean(copies)) < np.ptp(interval_of_mean(values)) / 3


def test_one_group_does_not_give_an_interval_of_no_width():
    assert np.ptp(interval_of_mean(np.arange(20.0), ["one"] * 20)) > 1
