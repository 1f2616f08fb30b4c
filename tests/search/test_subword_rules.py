"""Limits count words, whatever the tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from modcap.data.records import Record
from modcap.errors import ConfigError
from modcap.inference.backends.model import decode
from modcap.models import Decoder
from modcap.objectives.rewards import CiderReward
from modcap.registry import SEARCHES
from modcap.testing import random_visual
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import END
from modcap.text.words import Words

PIECES = Subwords()
PIECES.fit(["a dog and a cat ."])  # Any other word is spelt letter by letter.


class Reciter(Decoder):
    """Wants to say one text, each token with probability 0.9. After a full stop it would go on, or end."""

    def __init__(self, text, otherwise="."):
        super().__init__()
        self.wanted = torch.tensor([*PIECES.encode(text), *[END] * 400])
        self.otherwise = PIECES.encode(f"a{otherwise}")[-1]

    def forward(self, visual, tokens):
        odds = torch.full((*tokens.shape, len(PIECES)), 1e-12)
        odds[..., self.otherwise] = 0.1
        return odds.scatter(2, self.wanted[: tokens.shape[1], None].expand(*tokens.shape, 1), 0.9).log()

    def attention(self, visual, tokens):
        return torch.eye(6)[torch.arange(tokens.shape[1]) % 6].expand(len(tokens), -1, -1)


def say(decoder, **options):
    search = SEARCHES.build({"type": "BeamSearch", "beam_size": 1} | options, vocabulary=PIECES)
    return decode(nn.Identity(), decoder, PIECES, search, random_visual(1), attention=True)[0]


def test_length_confidence_and_attention_count_words():
    caption = say(Reciter("a yak (old)"), max_length=3, min_length=3)
    assert (caption.text, caption.words) == ("a yak (old)", ("a", "yak", "(old)"))
    assert caption.confidence == pytest.approx(0.9 ** ((len(PIECES.encode(caption.text)) + 1) / 4))
    assert caption.attention.grid[1].flatten().tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25, 0])


class Babbler(Decoder):
    """Draws from a few tokens, which spell the same words in several ways."""

    def forward(self, visual, tokens):
        odds = torch.full((*tokens.shape, len(PIECES)), 1e-30)
        odds[..., [END, *PIECES.encode("a dog"), *PIECES.encode("xa A,\n")]] = 1
        odds[..., END] = 0.3
        return odds.log()


@given(st.integers(0, 999), st.integers(1, 3))
def test_samples_keep_every_limit_in_words(seed, n):
    spec = dict(type="Sampling", n_best=2, min_length=2, max_length=5, no_repeat_ngram=n)
    search = SEARCHES.build(spec, vocabulary=PIECES, generator=torch.Generator().manual_seed(seed))
    for tokens in search(Babbler(), random_visual(1)).tokens[0].tolist():
        text = PIECES.decode(tokens)
        assert 2 <= len(text.split(" ")) == len(text.split()) <= 5
        words = text.lower().replace(",", "").split()
        ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        assert len(set(ngrams)) == len(ngrams)


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("a dog. a cat.", "A dog."),
        ("a dog in St. Paul, 2.5 km! a cat.", "A dog in St. Paul, 2.5 km!"),
        ("a dog and a cat and a dog and a cat and a dog and a cat and a dog", "A dog and a cat and a dog."),
    ],
)
def test_one_sentence_ends_with_the_first_and_is_never_cut_off(wanted, said):
    caption = say(Reciter(wanted), one_sentence=True, max_length=16)
    assert caption.text == said
    assert caption.confidence > 0.3, "ending must not count as unlikely where the model would have gone on"


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("a dog. a cat. a St. Paul yak! a dog.", "A dog. a cat. a St. Paul yak!"),
        ("a dog. a cat.", "A dog. a cat."),
        ("a dog. a cat", "A dog. a cat."),
        ("a dog. a cat. a dog and a cat and a dog and a cat.", "A dog. a cat."),
    ],
)
def test_several_sentences_end_only_between_two(wanted, said):
    caption = say(Reciter(wanted), sentences=(2, 3), max_length=12)
    assert caption.text == said
    assert len(caption.words) == len(caption.attention.grid) == len(said.split())
    assert caption.confidence > 0.3


def test_a_caption_goes_on_to_its_fewest_sentences():
    class Laconic(Decoder):
        """Would end at once, and otherwise says "a dog." again and again."""

        def forward(self, visual, tokens):
            sentence = torch.tensor(PIECES.encode("a dog."))
            odds = torch.full((*tokens.shape, len(PIECES)), 1e-12)
            odds[..., END] = 0.9
            odds[:, range(tokens.shape[1]), sentence[torch.arange(tokens.shape[1]) % len(sentence)]] = 0.1
            return odds.log()

        attention = Reciter.attention

    assert say(Laconic(), sentences=(3, 5)).text == "A dog. a dog. a dog."


@pytest.mark.parametrize("search", ["BeamSearch", "Sampling", "Consensus"])
def test_a_prefix_begins_every_caption(search):
    built = SEARCHES.build(dict(type=search, prefix="A view:", n_best=2, max_length=4), vocabulary=PIECES)
    texts = [PIECES.decode(tokens) for tokens in built(Babbler(), random_visual(1)).tokens[0].tolist()]
    assert [text.startswith("A view:") for text in texts] == [True, True]
    with pytest.raises(ConfigError, match="does not know"):
        SEARCHES.build(dict(type=search, prefix="a zeppelin"), vocabulary=Words(["a"]))


def test_the_cider_reward_is_that_of_the_words():
    records = [Record(0, None, ("A yak and a dog.", "an old yak")), Record(1, None, ("A cat!", "a cat and a dog"))]
    (words := Words()).fit(["a an and old yak dog cat emu"])
    scores = []
    for vocabulary in (words, PIECES):
        rows = [torch.tensor([*vocabulary.encode(text), END]) for text in ("An old YAK, a dog", "a cat and an emu.")]
        scores.append(CiderReward(vocabulary, records).scores([0, 1], nn.utils.rnn.pad_sequence(rows, True)).tolist())
    assert scores[0] == pytest.approx(scores[1])
    assert min(scores[0]) > 0


def test_one_sentence_has_no_full_stop_before_min_length():
    words = say(Reciter("a dog. a cat.", otherwise=","), one_sentence=True, min_length=3).text
    assert words == "A dog, a cat."
