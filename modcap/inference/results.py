"""From features to captions as users get them."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from modcap.models.decoders.base import Decoder
from modcap.search.base import Search
from modcap.structures import Visual
from modcap.text.vocabulary import PAD, START, Vocabulary


class Attention(NamedTuple):
    """Where the model looked as it chose each word. A word's weights sum to 1 over the grid and the regions.

    Attributes:
        grid: ``(words, height, width)``, or ``None`` for a model with no grid.
        regions: ``(words, regions)``.
        boxes: ``(regions, 4)`` as left, top, right, bottom, in fractions of the image.
    """

    grid: np.ndarray | None
    regions: np.ndarray
    boxes: np.ndarray


@dataclass(frozen=True)
class Caption:
    """What a model says of one image.

    Attributes:
        text: The caption. That of a model with a word vocabulary is in lower case and has no punctuation, apart
            from a prefix.
        confidence: The geometric mean of its words' probabilities, from 0 to 1. It is not calibrated.
        alternatives: The next best captions, when ``n_best`` is above 1.
        attention: Given on request, if the decoder can tell.
        preview: Given with the attention, to draw it on: the image as the model saw it, 320 pixels on its long side.
        words: The parts of ``text`` that the attention has a map for. In Chinese and Japanese, they are signs.
        unfamiliar: Whether the image is unlike those that the model was trained on, which makes the caption a guess
            whatever its confidence. ``None`` if the model has no record of its training images.
        embedding: Given on request: the mean of the backbone's features, at unit length. Like images have near ones.
    """

    text: str
    confidence: float
    alternatives: tuple["Caption", ...] = ()
    attention: Attention | None = field(default=None, compare=False, repr=False)
    preview: Image.Image | None = field(default=None, compare=False, repr=False)
    words: tuple[str, ...] = field(default=(), compare=False, repr=False)
    unfamiliar: bool | None = None
    embedding: np.ndarray | None = field(default=None, compare=False, repr=False)


@torch.no_grad()
def describe(
    encoder: nn.Module, decoder: Decoder, vocabulary: Vocabulary, search: Search, visual: Visual, attention: bool
) -> list[Caption]:
    encoded = encoder(visual)
    tokens, log_probs = search(decoder, encoded._replace(embedding=visual.embedding))
    weights = None
    if attention:
        longest = max(1, int((tokens[:, 0] != PAD).sum(dim=1).max()))
        weights = decoder.attention(encoded, F.pad(tokens[:, 0, : longest - 1], (1, 0), value=START))

    # A plugin's search need not have called its base's constructor.
    prefix, as_sentence = getattr(search, "prefix", ""), getattr(search, "one_sentence", False)
    captions = []
    for image, (own_tokens, own_log_probs) in enumerate(zip(tokens.tolist(), log_probs.tolist(), strict=True)):
        hypotheses = zip(own_tokens, own_log_probs, strict=True)
        best, *others = (_caption(vocabulary, *hypothesis, prefix, as_sentence) for hypothesis in hypotheses)
        looked = None
        if weights is not None:
            by_word = [
                weights[image, span.start : span.stop].mean(dim=0) for span in vocabulary.word_spans(own_tokens[0])
            ]
            looked = _attention(torch.stack(by_word) if by_word else weights[image, :0], visual, image)
        captions.append(replace(best, alternatives=tuple(other for other in others if other.text), attention=looked))
    return captions


def _caption(vocabulary: Vocabulary, tokens: list[int], log_prob: float, prefix: str, as_sentence: bool) -> Caption:
    """A ``prefix`` comes back as typed. Without one, a sentence gets a capital, unless it begins as "iPhone" does."""
    text = vocabulary.decode(tokens)
    words = [vocabulary.decode(tokens[span.start : span.stop]) for span in vocabulary.word_spans(tokens)]
    spelt = vocabulary.decode(vocabulary.encode(prefix))
    if spelt and text.startswith(spelt):
        text = " ".join(prefix.split()) + text.removeprefix(spelt)
    elif as_sentence and words and words[0].islower():
        text, words[0] = (part[:1].upper() + part[1:] for part in (text, words[0]))
    return Caption(text, math.exp(log_prob / (len(words) + 1)), words=tuple(words))


def _attention(weights: Tensor, visual: Visual, image: int) -> Attention:
    values, cells = weights.float().cpu().numpy(), visual.height * visual.width
    grid = values[:, :cells].reshape(-1, visual.height, visual.width) if cells else None
    if visual.mask is None or visual.boxes is None:
        return Attention(grid, values[:, :0], np.zeros((0, 4)))
    real = visual.mask[image].cpu().numpy()
    return Attention(grid, values[:, cells:][:, real], visual.boxes[image].float().cpu().numpy()[real])
