"""Chooses the images of the report's gallery, and what it says of each."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from modcap.data.images.picture import Picture, resize_longest
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.errors import DataError
from modcap.inference.types import Attention, Caption
from modcap.report.figures import strongest_regions
from modcap.text.tokenizer import tokenize

_MAX_CARDS = 300
EXTREMES = 100
_THUMBNAIL_SIDE = 256


class Word(NamedTuple):
    """A word of a caption.

    Attributes:
        text: The word as the caption has it.
        spaced: Whether a space comes before it. Chinese and Japanese have none.
        known: Whether one of the image's references has it, in any letter case.
        look: Where the model looked, as JSON for the page's script.
    """

    text: str
    spaced: bool
    known: bool
    look: str | None


class Card(NamedTuple):
    """One image of the gallery. ``rank`` is its place in the whole split by CIDEr, from 1 for the worst."""

    record: Record
    caption: Caption
    cider: float
    rank: int
    thumbnail: str | None
    words: list[Word]


def gallery(
    records: Sequence[Record], captions: Sequence[Caption], ciders: np.ndarray, rendering: Rendering
) -> list[Card]:
    """Give the gallery's cards, from the worst CIDEr to the best."""
    worst_first, cards = ciders.argsort(kind="stable"), []
    for place in _shown_places(len(records)):
        n = worst_first[place]
        thumbnail = _thumbnail(Picture(records[n].image, rendering))
        words = list(caption_words(captions[n], records[n].captions))
        cards.append(Card(records[n], captions[n], ciders[n], place + 1, thumbnail, words))
    return cards


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _shown_places(images: int) -> list[int]:
    """Choose all the places of a small split; and of a large one, both ends and an even sample of the rest."""
    if images <= _MAX_CARDS:
        return list(range(images))
    between = np.linspace(EXTREMES, images - EXTREMES - 1, _MAX_CARDS - 2 * EXTREMES).round().astype(int)
    return [*range(EXTREMES), *between.tolist(), *range(images - EXTREMES, images)]


def caption_words(caption: Caption, references: Sequence[str] = ()) -> Iterator[Word]:
    """Split a caption into the words that a page shows."""
    known = {word for reference in references for word in tokenize(reference)}
    rest = caption.text
    for number, word in enumerate(caption.words or caption.text.split()):
        look = _attention_json(caption.attention, number) if caption.attention else None
        yield Word(word, not rest.startswith(word), known.issuperset(tokenize(word)), look)
        rest = rest.lstrip().removeprefix(word)


def _attention_json(attention: Attention, word: int) -> str:
    """Give a word's attention as JSON: its grid in whole numbers up to 99, and its strongest boxes with their tags."""
    boxes = [[*np.round([*box, weight], 3).tolist(), tag] for box, weight, tag in strongest_regions(attention, word)]
    heat = None if attention.grid is None else attention.grid[word]
    grid = [] if heat is None else (99 * heat / max(heat.max(), 1e-9)).round().astype(int).tolist()
    return json.dumps({"grid": grid, "boxes": boxes}, separators=(",", ":"))


def _thumbnail(picture: Picture) -> str | None:
    jpeg = io.BytesIO()
    try:
        resize_longest(picture.rgb, _THUMBNAIL_SIDE).save(jpeg, "JPEG", quality=75)
    except DataError:  # A model on precomputed regions may never have opened it.
        return None
    return data_url(jpeg.getvalue(), "jpeg")
