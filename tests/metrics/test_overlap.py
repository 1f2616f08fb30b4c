"""Our BLEU, ROUGE-L and CIDEr-D equal pycocoevalcap's, image by image."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from modcap.data.datasets.photographs import Flickr8k
from modcap.metrics import overlap
from modcap.metrics.overlap import bleu, bleu_counts, cider_by_image, rouge_by_image
from modcap.metrics.scorers import Scorer, tokenized


def assert_equals_pycocoevalcap(said, wanted):
    pair = tokenized(said, wanted)
    whole, by_image = Bleu(4).compute_score(*pair, verbose=0)
    counts = bleu_counts(*pair)
    assert list(bleu(counts.sum(axis=0)).values()) == pytest.approx(whole, abs=1e-9)
    assert [list(bleu(own).values()) for own in counts] == pytest.approx(np.transpose(by_image), abs=1e-9)
    has_words = [bool(text) for (text,) in pair[1].values()]
    assert rouge_by_image(*pair) == pytest.approx(Rouge().compute_score(*pair)[1] * has_words, abs=1e-9)
    assert cider_by_image(*pair) == pytest.approx(Cider().compute_score(*pair)[1], abs=1e-9)


SENTENCES = st.lists(st.sampled_from(["ab", "cd", "ef", "gh"]), max_size=9).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1, max_size=6))
def test_any_small_corpus(images):
    said, wanted = zip(*images, strict=True)
    assume(any(map(any, wanted)))
    assert_equals_pycocoevalcap(said, wanted)


def test_many_blocks_and_a_word_that_a_byte_cannot_count(scenes, monkeypatch):
    monkeypatch.setattr(overlap, "_WORD_PAIRS", 1000)
    said = [*(record.captions[0] for record in scenes.train), "boat " * 300]
    assert_equals_pycocoevalcap(said, [*(record.captions[1:] for record in scenes.train), ["boat " * 298]])


def test_real_captions(real_data):
    records = Flickr8k().read()[:500]
    assert_equals_pycocoevalcap([record.captions[0] for record in records], [record.captions[1:] for record in records])


def test_pycocoevalcap_itself_is_a_metric():
    scores = Scorer(["BLEU", "ROUGE_L", "CIDEr", "pycocoevalcap"])(
        ["a red boat on the sea", "two planes"], [["a boat on the sea", "a red ship"], ["two planes are parked"]]
    )
    ours = {name: value for name, value in scores.items() if not name.endswith("_coco")}
    assert len(ours) == 6
    assert {name: scores[f"{name}_coco"] for name in ours} == pytest.approx(ours, abs=1e-9)
