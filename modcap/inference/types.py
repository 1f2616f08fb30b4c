"""The values that travel from the inputs, through a backend, to the writers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from modcap.data.images.picture import Picture
from modcap.data.images.windows import Window
from modcap.errors import ModcapError

_SEED_STEP = 0x9E3779B97F4A7C15  # From one batch's seed to the next: far, so that near seeds share no batch's.


class Attention(NamedTuple):
    """Holds where the model looked for each word. A word's weights sum to 1 over the grid and the regions.

    Attributes:
        grid: ``(words, height, width)``, or ``None`` for a model with no grid.
        regions: ``(words, regions)``.
        boxes: ``(regions, 4)`` as left, top, right, bottom, in fractions of the image.
        labels: Each box's class by its name, or by its number if the model has no names. Empty if it has no classes.
        scores: ``(regions,)``, the detector's confidence in each box, or ``None`` if it gives none.
    """

    grid: np.ndarray | None
    regions: np.ndarray
    boxes: np.ndarray
    labels: tuple[str, ...] = ()
    scores: np.ndarray | None = None


@dataclass(frozen=True)
class Caption:
    """Holds what a model says of one image.

    Attributes:
        text: The caption. That of a model with a word vocabulary is in lower case and has no punctuation, apart
            from a prefix.
        confidence: The geometric mean of its words' probabilities, from 0 to 1. It is not calibrated. ``None``
            from a backend that has none.
        alternatives: The next best captions, when ``n_best`` is above 1.
        attention: Given on request, if the decoder can tell.
        preview: Given with the attention, to draw it on: the image as the model saw it, 320 pixels on its long side.
        words: The parts of ``text`` that the attention has a map for. In Chinese and Japanese, they are signs.
        unfamiliar: Whether the image is unlike those that the model was trained on, which makes the caption a guess
            whatever its confidence. ``None`` if the model has no record of its training images.
        embedding: Given on request: the mean of the backbone's features, at unit length. It is near for similar images.
        warnings: What a user should know of the picture, such as that it is blank. Each follows the image's name.
        keywords: Given on request: the entries of a list that fit the image, the best first.
    """

    text: str
    confidence: float | None = None
    alternatives: tuple["Caption", ...] = ()
    attention: Attention | None = field(default=None, compare=False, repr=False)
    preview: Image.Image | None = field(default=None, compare=False, repr=False)
    words: tuple[str, ...] = field(default=(), compare=False, repr=False)
    unfamiliar: bool | None = None
    embedding: np.ndarray | None = field(default=None, compare=False, repr=False)
    warnings: tuple[str, ...] = field(default=(), compare=False, repr=False)
    keywords: tuple[str, ...] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Tile:
    """A captioned part of a large image: a tile, or a feature of a file of polygons.

    Attributes:
        caption: What the model says of it.
        scene: The file that it is from.
        window: Its ``left``, ``top``, ``width`` and ``height`` in pixels.
        footprint: Its outline as a GeoJSON geometry in WGS 84, or ``None`` if it has no place on the ground.
        outline: The same as a polygon in the file's own coordinate system. A feature's is as its own file has it.
        crs: That system, as a code such as ``EPSG:32633`` or else as WKT.
        fields: A feature's attributes, or ``None`` for a tile.
        feature: A feature's id, likewise.
    """

    caption: Caption
    scene: Path
    window: Window
    footprint: dict[str, Any] | None = None
    outline: dict[str, Any] | None = None
    crs: str | None = None
    fields: dict[str, Any] | None = None
    feature: int | None = None


class Place(NamedTuple):
    """Says where a window or a feature lies on the ground. ``Tile`` describes the attributes."""

    footprint: dict[str, Any]
    outline: dict[str, Any]
    crs: str
    fields: dict[str, Any] | None = None


class Key(NamedTuple):
    """Says which picture an item or a result is about. No two pictures of one call have the same key.

    Attributes:
        number: Its place among all the call's pictures, from 0. Those that are skipped count too.
        file: Its file, or ``None`` for a picture in memory.
        window: The part of that file, or ``None`` for all of it.
        feature: The id of the polygon in that window, if the picture is of that alone.
    """

    number: int
    file: Path | None = None
    window: Window | None = None
    feature: int | None = None

    def __str__(self) -> str:
        if self.feature is not None:
            return f"{self.file}, feature {self.feature}"
        tile = f", the tile at {self.window.left},{self.window.top}" if self.window else ""
        return f"{self.file or 'image'}{tile}"


class Item(NamedTuple):
    """A picture that is to be captioned, or the error that keeps it from being read.

    Attributes:
        notes: What a user should know of how its file was read.
        sent_as: The name of an upload's file.
    """

    key: Key
    picture: Picture | ModcapError
    place: Place | None = None
    notes: Sequence[str] = ()
    sent_as: str = ""


class Result(NamedTuple):
    """An item's caption, or the error that says why it has none."""

    key: Key
    outcome: Caption | ModcapError
    place: Place | None = None


@dataclass(frozen=True)
class Options:
    """Holds what one call asks of a backend.

    Attributes:
        decoding: The decoding options that were given, such as ``prompt`` or ``beam_size``.
        batch_size: The most pictures that come at once.
        seed: It makes sampling repeatable, by way of ``seed_of_batch``.
        attention: Whether to give where the model looked, if it can tell.
        embedding: Whether to give each picture's embedding, if it has one.
        alternatives: Whether to give the next best captions, if it finds some anyway.
        keywords: The list of keywords to tag each picture with. That is done for the backend.
    """

    decoding: Mapping[str, Any] = field(default_factory=dict)
    batch_size: int = 16
    seed: int | None = None
    attention: bool = False
    embedding: bool = False
    alternatives: bool = False
    keywords: str | Path | None = None

    def batch_of(self, key: Key) -> int:
        """Give the number of a picture's batch, which is the same however a job is shared or interrupted."""
        return key.number // self.batch_size

    def seed_of_batch(self, key: Key) -> int:
        """Give the seed for the batch that has this picture."""
        return (int(self.seed or 0) + self.batch_of(key) * _SEED_STEP) % 2**64


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The options that change a model's captions. Each is also a keyword of ``Captioner.caption``.

    Args:
        length: Write one sentence, which is the default, or several. A model must take prompts to write several.
        prepend: Put this text before every caption, as it is typed, such as a trigger word. The model never sees it.
        beam_size: How many captions beam search keeps; 1 is greedy decoding.
        length_penalty: Beam search's length penalty. A value above 0 favours longer captions.
        no_repeat_ngram: Forbid repeating a run of this many words.
        min_length: The fewest words that a caption may have.
        max_length: The most words that a caption may have.
        n_best: How many captions to give for each image, the best first.
        top_k: Sample each word from this many of the likeliest.
        top_p: Sample each word from the likeliest that together reach this probability (nucleus sampling).
        temperature: Sample at this temperature. A value below 1 favours likelier words.
        prompt: The question or instruction for a model that has a pretrained language model. In it, {name} is the
            file's name without its extension, and {folder} is its folder's.
        prefix: Make the model begin every caption with these words, and go on from them.
        search: Decode with this search in place of the model's own. To see them all, run: modcap list searches
    """

    length: Literal["short", "long"] | None = None
    prepend: str | None = None
    beam_size: int | None = None
    length_penalty: float | None = None
    no_repeat_ngram: int | None = None
    min_length: int | None = None
    max_length: int | None = None
    n_best: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    prompt: str | None = None
    prefix: str | None = None
    search: str | None = None
