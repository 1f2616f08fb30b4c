import itertools

import pytest
import torch
from torch.testing import assert_close

from modcap.models.decoders.transformer import SemanticTransformer
from modcap.registry import SEARCHES
from modcap.search.beam import BeamSearch
from modcap.search.options import with_options
from modcap.structures import map_tensors
from modcap.testing import random_visual
from modcap.text.vocabulary import END, PAD, START


def make_decoder(words, end_bias=0.0):
    decoder = SemanticTransformer(32, 4 + words).eval().requires_grad_(False)
    decoder.classifier.weight *= 4
    decoder.layers[0].cross_attention.out.weight *= 8
    decoder.classifier.bias[END] += end_bias
    return decoder


def said(tokens):
    return [token for token in tokens.tolist() if token != PAD]


def only(visual, image):
    return map_tensors(lambda x: x[image : image + 1], visual)


def log_prob(decoder, visual, caption):
    log_probs = decoder(visual, torch.tensor([[START, *caption[:-1]]]))[0].log_softmax(-1)
    return log_probs[range(len(caption)), caption].sum().item()


@pytest.mark.parametrize("length_penalty", [0.0, 0.7])
def test_batched_beam_equals_one_image_at_a_time(length_penalty):
    decoder, visual = make_decoder(8, end_bias=1), random_visual(12, regions=True)
    search = BeamSearch(3, length_penalty, n_best=2, max_length=9)
    together = search(decoder, visual)
    assert len({len(said(tokens[0])) for tokens in together.tokens}) > 1, "images should finish at different steps"
    for image in range(12):
        assert_close(search(decoder, only(visual, image)), only(together, image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_wide_beam_finds_the_exhaustive_best(length_penalty):
    decoder, visual = make_decoder(3), random_visual(4)
    captions = [[*words, END] for n in (1, 2, 3) for words in itertools.product((4, 5, 6), repeat=n)]
    found = BeamSearch(40, length_penalty, n_best=4, max_length=3)(decoder, visual)
    for image in range(4):
        totals = [(log_prob(decoder, only(visual, image), caption), caption) for caption in captions]
        best = sorted(totals, key=lambda pair: -pair[0] / len(pair[1]) ** length_penalty)[:4]
        assert [said(tokens) for tokens in found.tokens[image]] == [caption for _, caption in best]
        assert found.log_probs[image].tolist() == pytest.approx([total for total, _ in best], abs=1e-4)


def test_a_beam_of_one_is_greedy():
    decoder, visual = make_decoder(8, end_bias=1), random_visual(8)
    found = BeamSearch(1, length_penalty=1.0, max_length=6)(decoder, visual)
    for image in range(8):
        caption = []
        while END not in caption:
            logits = decoder(only(visual, image), torch.tensor([[START, *caption]]))[0, -1]
            options = [END] if len(caption) == 6 else [*range(4, 12), *[END] * bool(caption)]
            caption.append(max(options, key=lambda token: logits[token]))
        assert said(found.tokens[image, 0]) == caption


def test_a_beam_that_never_ends_is_cut_at_the_limit():
    found = BeamSearch(3, max_length=7)(make_decoder(8, end_bias=-1e4), random_visual())
    assert (found.tokens[:, 0, :7] > END).all()
    assert (found.tokens[:, 0, 7] == END).all()


def test_a_caption_is_never_shorter_than_the_minimum():
    found = BeamSearch(3, min_length=4)(make_decoder(8, end_bias=50), random_visual())
    assert [len(said(tokens[0])) for tokens in found.tokens] == [5, 5, 5]


@pytest.mark.parametrize("n", [1, 2, 3])
def test_no_ngram_is_repeated(n):
    decoder, visual = make_decoder(20), random_visual()
    decoder.classifier.bias[4] += 30

    def repeats(**options):
        words = said(BeamSearch(min_length=10, max_length=10, **options)(decoder, visual).tokens[0, 0])
        ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        return len(ngrams) - len(set(ngrams))

    assert repeats() > 0
    assert repeats(no_repeat_ngram=n) == 0


def test_another_prompt_lifts_the_models_fewest_words_unless_they_are_given():
    own = {"type": "BeamSearch", "min_length": 6}
    options = [{}, {"prompt": "What colour is it?"}, {"prompt": "What colour is it?", "min_length": 3}]
    assert [SEARCHES.build(with_options(own, each)).min_length for each in options] == [6, 1, 3]
