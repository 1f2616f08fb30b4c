"""A scene is an open file that is being cut into tiles or parcels. Only what is asked for is decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from modcap.data.images.formats import open_image
from modcap.data.images.parcels import MIN_COVER, Parcel, blank_pixels, isolated
from modcap.data.images.picture import Picture, named_errors, reading_notes
from modcap.data.images.reader import Reader
from modcap.data.images.rendering import Rendering, empty_pixels
from modcap.data.images.windows import Window
from modcap.errors import MissingExtraError
from modcap.inference.geo import Georeference

MIN_VALID_SHARE = 0.1


@contextmanager
def open_scene(path: Path, rendering: Rendering, cure: str | None = None) -> Iterator["Scene"]:
    """Open a file. Whatever goes wrong with it inside is raised as a ``DataError`` that names it.

    Args:
        cure: If the file must have a place on the ground, what to tell a user to do when it has none.
    """
    with named_errors(path), open_image(path) as reader:
        yield Scene(path, reader, rendering, cure)


class Scene:
    """Gives the pictures of a file's windows and parcels. Get one from ``open_scene``.

    Attributes:
        georeference: Its place on the ground, or ``None`` if it has none.
    """

    def __init__(self, path: Path, reader: Reader, rendering: Rendering, cure: str | None) -> None:
        self.path, self.reader, self.frame, self._rendering = path, reader, reader.frame, rendering
        self.georeference: Georeference | None = None
        try:
            self.georeference = Georeference(path, cure or "", self.frame.orientation)
        except (ValueError, MissingExtraError):
            if cure:
                raise

    @cached_property
    def window_rendering(self) -> Rendering:
        """What renders its windows. All get the whole file's range of values, so that a dark one stays dark."""
        return self.reader.tile_rendering(self._rendering)

    def prepare(self) -> list[str]:
        """See that its windows can be shown, and say what a user should know of how they are read."""
        _ = self.window_rendering
        return reading_notes(self.reader, self._rendering)

    def is_invisible(self) -> bool:
        return self.reader.is_invisible(self._rendering)

    def whole(self) -> Picture:
        return Picture(self.path, self._rendering)

    def window(self, window: Window) -> Picture:
        """Read a window, whatever it shows."""
        return Picture(self.reader.read(self._rendering, window), self.window_rendering)

    def tile(self, window: Window) -> Picture | None:
        """Read a tile, or give ``None`` if nearly all of it is blank."""
        if self.reader.is_invisible(self._rendering, window):
            return None
        values = self.reader.read(self._rendering, window)
        return Picture(values, self.window_rendering) if 1 - self._blank(values).mean() >= MIN_VALID_SHARE else None

    def cover(self, parcel: Parcel) -> float:
        """Give the share of a parcel's feature that lies on pixels with data. It is 0 for one that cannot be judged."""
        try:
            return self._read_parcel(parcel, None)[2]
        except (ValueError, OSError):
            return 0

    def parcel(self, parcel: Parcel, judged: float | None) -> Picture:
        """Read a picture of a parcel alone. ``judged`` is the side in metres of what the model judges, if known.

        Raises:
            ValueError: The model cannot judge it, and why.
        """
        assert self.georeference
        values, inside, cover = self._read_parcel(parcel, judged)
        if cover < MIN_COVER:
            raise ValueError(f"only {cover:.0%} of it lies on pixels that have data")
        alone = isolated(values, inside & ~empty_pixels(values), self.georeference.pixel_size(parcel.window))
        return Picture(alone, self.window_rendering)

    def _read_parcel(self, parcel: Parcel, judged: float | None) -> tuple[np.ndarray, np.ndarray, float]:
        """Give the values around a parcel, which of them lie inside it, and its ``cover``."""
        assert self.georeference
        parcel.check_size(self.georeference.pixel_size(parcel.window), judged)
        values, inside = self.reader.read(self._rendering, parcel.window), parcel.inside(parcel.window)
        return values, inside, parcel.cover(inside, self._blank(values))

    def _blank(self, values: np.ndarray) -> np.ndarray:
        """Mark the pixels that show no ground. Only a map has a collar: in a drawing, white is paper."""
        return blank_pixels(values) if self.georeference else empty_pixels(values)
