import pytest
import torch

from modcap.models import Decoder
from modcap.search.sampling import Sampling
from modcap.testing import random_visual
from modcap.text.vocabulary import END, PAD


class Constant(Decoder):
    def forward(self, visual, tokens):
        return torch.tensor([1, 1, 1, 1, 0.1, 0.5, 0.3, 0.1]).log().expand(*tokens.shape, -1)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.5, 0.3, 0.1]),
        ({"top_k": 2}, [0, 5 / 8, 3 / 8, 0]),
        ({"top_p": 0.7}, [0, 5 / 8, 3 / 8, 0]),
        ({"top_p": 0.4}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 36, 25 / 36, 9 / 36, 1 / 36]),
    ],
)
def test_words_are_drawn_by_their_probability(options, shares):
    tokens, _ = Sampling(1000, max_length=1, **options)(Constant(), random_visual(8))
    assert (tokens[..., 0].flatten().bincount(minlength=8) / 8000).tolist() == pytest.approx([0] * 4 + shares, abs=0.02)
    assert (tokens[..., 1] == END).all()


def test_a_caption_ends_when_the_rules_leave_no_word():
    tokens, _ = Sampling(min_length=9, no_repeat_ngram=1)(Constant(), random_visual(1))
    assert sorted(token for token in tokens.flatten().tolist() if token != PAD) == [END, 4, 5, 6, 7]
