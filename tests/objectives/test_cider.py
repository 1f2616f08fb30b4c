import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider_scorer import CiderScorer, cook_refs, cook_test
from torch.nn.utils.rnn import pad_sequence

from modcap.data.datasets.photographs import Flickr8k
from modcap.data.records import Record
from modcap.objectives.rewards import CiderReward
from modcap.text.tokenizer import tokenize
from modcap.text.vocabulary import END
from modcap.text.words import Words


def assert_equals_pycocoevalcap(records, vocabulary, said, score_end):
    """``said`` has one caption for each record. Ours sees them in reverse, and twice each."""
    tokens = pad_sequence([torch.tensor([*vocabulary.encode(text), END]) for text in said], batch_first=True)
    end = " <end>" * score_end
    reference = CiderScorer()
    reference.crefs = [cook_refs([" ".join(tokenize(text)) + end for text in r.captions]) for r in records]
    reference.ctest = [cook_test(vocabulary.decode(row.tolist()) + end) for row in tokens]
    reference.compute_doc_freq()
    images = list(reversed(range(len(records))))
    ours = CiderReward(vocabulary, records, score_end).scores(images, tokens[images].repeat_interleave(2, dim=0))
    assert ours[::2].tolist()[::-1] == pytest.approx(reference.compute_cider(), abs=1e-6)


SENTENCES = st.lists(st.sampled_from(["ab", "cd", "ef", "rare"]), max_size=8).map(" ".join)


@given(
    st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=2, max_size=5), st.booleans()
)
def test_any_small_corpus(images, score_end):
    records = [Record(0, None, references) for _, references in images]
    assert_equals_pycocoevalcap(records, Words(["ab", "cd", "ef"]), [said for said, _ in images], score_end)


def test_real_captions(real_data):
    whole = Flickr8k().read()[:300]
    vocabulary = Words(min_count=2)
    vocabulary.fit(text for record in whole for text in record.captions)
    records = [record._replace(captions=record.captions[1:]) for record in whole]
    assert_equals_pycocoevalcap(records, vocabulary, [record.captions[0] for record in whole], score_end=False)
