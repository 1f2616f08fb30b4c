import numpy as np
import pytest

from modcap import ModcapError
from modcap.metrics.intervals import ImageScores
from modcap.models import CiderRegression, Kernel, regression

KINDS = ["Boats in a harbour.", "forest", "Two planes on a runway.", "dense residential area", "海辺の家"]


def examples(count, noise=0.5, seed=0):
    kinds = np.arange(count) % len(KINDS)
    vectors = np.eye(len(KINDS), 12)[kinds] + noise * np.random.default_rng(seed).normal(size=(count, 12)) / 3
    return vectors, [[KINDS[kind]] for kind in kinds]


def keys(vectors, training):
    variance = training.var(axis=0)
    standard = (vectors - training.mean(axis=0)) / np.sqrt(variance + 0.01 * variance.mean())
    return standard / np.linalg.norm(standard, axis=1, keepdims=True)


def ridge_regression(known, scores, new, kernel):
    matrix = np.exp(kernel.sharpness * (known @ known.T - 1)) + kernel.ridge * np.eye(len(known))
    return np.exp(kernel.sharpness * (new @ known.T - 1)) @ np.linalg.solve(matrix, scores)


def cider(texts, captions):
    return np.column_stack([ImageScores([text] * len(captions), captions).cider for text in texts])


def test_it_is_kernel_ridge_regression_of_any_captions_cider():
    (vectors, captions), new = examples(40), examples(7, seed=1)[0]
    texts, kernel = ["boats on a runway", "a dense forest"], Kernel(2, 0.3)
    expected = ridge_regression(keys(vectors, vectors), cider(texts, captions), keys(new, vectors), kernel)
    found = CiderRegression.fit(vectors, captions, kernel).expected(new, texts)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("noise", [0.3, 1.5, 6])
def test_its_settings_are_those_that_leaving_each_image_out_finds(noise):
    vectors, captions = examples(30, noise)
    known, scores = keys(vectors, vectors), cider(KINDS, captions)

    def error(kernel):
        others = ~np.eye(30, dtype=bool)
        return np.square([ridge_regression(known[o], scores[o], known[~o], kernel) - scores[~o] for o in others]).mean()

    kernels = [Kernel(sharpness, ridge) for sharpness in regression._SHARPNESSES for ridge in regression._RIDGES]
    assert CiderRegression.fit(vectors, captions).kernel == min(kernels, key=error)


@pytest.mark.parametrize("landmarks", [2048, 23])
def test_new_images_get_their_kinds_caption_as_it_was_written(monkeypatch, landmarks):
    monkeypatch.setattr(regression, "_MAX_LANDMARKS", landmarks)
    new, wanted = examples(20, seed=1)
    chosen = CiderRegression.fit(*examples(200)).choose(new)
    assert [[best.text] for (best,) in chosen] == wanted


def test_an_image_between_two_kinds_gets_less_confidence_and_a_short_caption_does_not_lose():
    kinds = np.eye(5, 12)
    (sure, _), (first, second) = CiderRegression.fit(*examples(100, 0.2)).choose([kinds[1], kinds[:2].mean(0)], 2)
    assert sure.text == "forest"
    assert sure.confidence > 0.9
    assert {first.text, second.text} == set(KINDS[:2])
    assert first.confidence < 0.8


def test_copies_and_a_single_image_can_be_fitted():
    for count in (1, 6):
        fitted = CiderRegression.fit(np.ones((count, 4)), [["A boat."]] * count)
        assert fitted.choose(np.zeros((1, 4)))[0][0].text == "A boat."


def test_a_caption_that_is_part_of_every_other_can_win():
    vectors, captions = examples(50, 0.2)
    flaws = dict(zip(KINDS, ["", " with a crack", " with dust", " in snow", " in shade"], strict=True))
    fitted = CiderRegression.fit(vectors, [[f"A solar panel{flaws[kind]}."] for (kind,) in captions])
    chosen = [best for (best,) in fitted.choose(np.eye(5, 12))]
    assert [best.text for best in chosen] == [f"A solar panel{flaw}." for flaw in flaws.values()]
    assert min(best.confidence for best in chosen) > 0.9


def test_runners_up_differ_in_their_words():
    fitted = CiderRegression.fit(np.eye(4), [["a red roof"], ["A red roof."], ["A red roof."], ["A boat."]])
    assert [choice.text for choice in fitted.choose(np.eye(4)[:1], 3)[0]] == ["A red roof.", "A boat."]


def test_past_the_limit_on_candidates_the_shared_captions_stay(monkeypatch):
    monkeypatch.setattr(regression, "_MAX_CANDIDATES", 7)
    vectors, captions = examples(20)
    candidates = CiderRegression.fit(vectors, [[f"tile {n}", *own] for n, own in enumerate(captions)]).candidates
    assert candidates == [*KINDS, "tile 0", "tile 10"]


@pytest.mark.parametrize(
    ("vectors", "captions", "message"),
    [
        (np.ones((2, 4)), [["a"]], "for each of the 1 images"),
        ([], [], "for each of the 0 images"),
        (np.full((1, 4), np.nan), [["a"]], "finite"),
        (np.ones((1, 4)), ["a boat"], "needs a list of captions"),
        (np.ones((1, 4)), [["..."]], "each with a word"),
        (np.ones((1, 4)), [["a " * 201]], "at most"),
    ],
)
def test_bad_examples_are_named(vectors, captions, message):
    with pytest.raises(ModcapError, match=message):
        CiderRegression.fit(vectors, captions)


def test_the_collection_standardises_a_few_images_and_nearness_is_the_best_cosine():
    (vectors, captions), kernel = examples(40), Kernel(2, 1)
    known, new = keys(vectors[:3], vectors), keys(vectors[3:], vectors)
    fitted = CiderRegression.fit(vectors[:3], captions[:3], kernel, collection=vectors)
    expected = ridge_regression(known, cider(KINDS, captions[:3]), new, kernel)
    np.testing.assert_allclose(fitted.expected(vectors[3:], KINDS), expected, atol=0.01)
    np.testing.assert_allclose(fitted.nearness(vectors[3:]), (new @ known.T).max(axis=1), atol=1e-5)
