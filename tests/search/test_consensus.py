import numpy as np
import pytest
import torch

from modcap.models import CiderRegression, Decoder, Kernel
from modcap.search.beam import BeamSearch
from modcap.search.options import with_options
from modcap.search.rerank import Consensus, RegressionConsensus, _agreement
from modcap.testing import random_visual
from modcap.text.vocabulary import END, PAD
from modcap.text.words import Words

# The likeliest caption has nothing in common with the rest, which agree but for their last word.
ODDS = {(4, 5, 6): 0.3, (7, 8, 9, 10): 0.25, (7, 8, 9, 11): 0.23, (7, 8, 9, 12): 0.22}


class Table(Decoder):
    def forward(self, visual, tokens):
        odds = torch.full((*tokens.shape, 13), 1e-9)
        for row, words in enumerate(tokens[:, 1:].tolist()):
            for caption, chance in ODDS.items():
                for place, token in enumerate([*caption, END][: tokens.shape[1]]):
                    odds[row, place, token] += chance * (tuple(words[:place]) == caption[:place])
        return odds.log()


def best(search):
    tokens, log_probs = search(Table(), random_visual(2))
    return tuple(token for token in tokens[1, 0].tolist() if token not in (PAD, END)), log_probs[1, 0].exp().item()


def test_the_caption_with_most_support_beats_the_likeliest():
    assert best(BeamSearch(4, max_length=5)) == ((4, 5, 6), pytest.approx(0.3))
    assert best(Consensus(4, max_length=5)) == ((7, 8, 9, 10), pytest.approx(0.25))


def test_a_cold_vote_gives_the_likeliest():
    assert best(Consensus(4, vote_temperature=0.01, max_length=5))[0] == (4, 5, 6)


def test_more_candidates_than_there_are_captions():
    tokens, log_probs = Consensus(20, n_best=20, max_length=1)(Table(), random_visual(1))
    assert log_probs[0].isfinite().tolist() == [True] * 9 + [False] * 11
    assert tokens[0, 0].tolist() == [7, END]


def test_agreement_by_hand():
    agreement = _agreement(np.array([[4, 4, 5, 6], [4, 5, PAD, PAD]])) / 10
    penalty = torch.tensor(-4 / 72).exp().item()
    bigrams = 1 / 3**0.5
    # The word 4 is said twice and wanted once, or the reverse. CIDEr-D clips only what is said.
    expected = [1, ((1 + 1) / 12**0.5 + bigrams) / 4 * penalty, ((2 + 1) / 12**0.5 + bigrams) / 4 * penalty, 0.5]
    assert agreement.flatten().tolist() == pytest.approx(expected)


def test_decoding_options_leave_a_consensus_for_their_own_search():
    spec = {"type": "Consensus", "vote_temperature": 3, "max_length": 9}
    assert with_options(spec, {"temperature": 0.8}) == {"type": "Sampling", "temperature": 0.8, "max_length": 9}
    assert with_options(spec, {"beam_size": 2}) == {"type": "BeamSearch", "beam_size": 2, "max_length": 9}
    assert with_options(spec, {"n_best": 2}) == spec | {"n_best": 2}


def test_the_regression_gives_each_image_the_candidate_that_suits_it():
    vocabulary = Words([f"w{token}" for token in range(4, 13)])
    captions = [["w4 w5 w6"], ["w7 w8 w9 w12"], ["w10"]]
    regression = CiderRegression.fit(np.eye(3), captions, Kernel(4, 0.1))
    visual = random_visual(3)._replace(summary=torch.eye(3)[[1, 0, 1]])

    def said(weight):
        search = RegressionConsensus(vocabulary, regression, weight, candidates=4, max_length=5)
        return [vocabulary.decode(row) for row in search(Table(), visual).tokens[:, 0].tolist()]

    assert said(0.85) == ["w7 w8 w9 w12", "w4 w5 w6", "w7 w8 w9 w12"]
    assert said(0) == ["w7 w8 w9 w10"] * 3


@pytest.mark.parametrize("temperature", [0, -1, float("nan")])
def test_a_vote_needs_a_positive_temperature(temperature):
    with pytest.raises(ValueError, match="vote_temperature > 0"):
        Consensus(vote_temperature=temperature)
