"""The backend of ``choose:FILE``, whose caption is the line of that file that fits best."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.picture import Picture
from modcap.errors import ConfigError
from modcap.inference.backends.base import BACKENDS, Backend
from modcap.inference.lists import TextList
from modcap.inference.types import Caption, Key, Options

_RANKED = 3  # The best line and its runners-up.


@BACKENDS.register_module("choose")
class Choose(Backend):
    """Gives each picture the line of a text file that fits it best, by SigLIP. A file of one line is a search.

    The confidence is a line's share among all the lines; or, in a search, how well the one line fits.
    """

    decoding_options = ("n_best",)
    gives_confidence = gives_embeddings = is_ranking = True

    def __init__(self, name: str, device: str | None = None, precision: str = "fp32") -> None:
        if not name:
            raise ConfigError("name the file of lines to choose from, as in choose:classes.txt.")
        self.list = TextList(Path(name).expanduser(), device, precision)
        self.files = (self.list.path,)

    def identity(self) -> str:
        return self.list.identity()

    def prepare(self, options: Options) -> Options:
        count = options.decoding.get("n_best", _RANKED)
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"--n-best must be at least 1, not {count}.")
        return super().prepare(options)

    def read(self, picture: Picture, options: Options) -> Any:
        if np.ptp(picture.rgb.getextrema(), axis=1).max() == 0:
            picture.notes.append("is all one colour, so its caption is a guess.")
        return self.list.read(picture)

    def caption(self, pictures: Mapping[Key, Any], options: Options) -> dict[Key, Caption]:
        embeddings = self.list.embed(list(pictures.values()))
        scores = self.list.shares(embeddings) if len(self.list.lines) > 1 else self.list.fits(embeddings)
        captions = {}
        for key, own, embedding in zip(pictures, scores, embeddings, strict=True):
            order = np.argsort(-own, kind="stable")[: options.decoding.get("n_best", _RANKED)]
            best, *others = (Caption(self.list.lines[n], float(own[n])) for n in order)
            captions[key] = replace(
                best, alternatives=tuple(others), embedding=embedding if options.embedding else None
            )
        return captions
