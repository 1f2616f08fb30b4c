"""Cuts large images into tiles, each an item with its window and its place on the ground."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modcap.data.images.formats import open_image
from modcap.data.images.picture import Picture, named_errors, reading_notes
from modcap.data.images.reader import Reader
from modcap.data.images.rendering import Rendering, valid_share
from modcap.data.images.windows import Window
from modcap.errors import ConfigError, DataError, MissingExtraError
from modcap.inference.geo import Georeference
from modcap.inference.types import Item, Key, Place

_MIN_TILE, _MAX_TILE = 16, 4096
MIN_VALID_SHARE = 0.1

IsWanted = Callable[[Key], bool]


@dataclass(frozen=True)
class Tiling:
    """Cuts files into tiles. The attributes are the arguments of ``Captioner.tiles``."""

    size: int | None
    overlap: int = 0
    need_footprint: bool = False

    def __post_init__(self) -> None:
        if self.size is None:
            if self.overlap:
                raise ConfigError("only tiles can overlap. Give their side too, as in --tile 256.")
        elif not _MIN_TILE <= self.size <= _MAX_TILE:
            raise ConfigError(f"a tile's side must lie between {_MIN_TILE} and {_MAX_TILE} pixels, not {self.size}.")
        elif not 0 <= self.overlap < self.size:
            raise ConfigError(f"the overlap must lie between 0 and {self.size - 1} pixels, not {self.overlap}.")

    def items(self, files: Iterable[Path], rendering: Rendering, is_wanted: IsWanted) -> Iterator[Item]:
        """Give each wanted tile that has data, read as it is asked for.

        A file that fails as a whole gives one error, whose key has no window.
        """
        number = 0
        for path in files:
            try:
                with named_errors(path), open_image(path) as reader:
                    raster = _Raster(path, reader, self, rendering)
                    # Every window is numbered, even in a file that proves unreadable, so no later batch shifts.
                    for window in raster.windows():
                        key = Key(number, path, window)
                        number += 1
                        if is_wanted(key) and (item := raster.item(key, window)):
                            yield item
                    raster.check_was_read()
            except DataError as error:
                yield Item(Key(number, path), DataError(str(error)))  # Its traceback would keep the file in memory.


class _Raster:
    """An open file that is being cut. Nothing is decoded until a tile is wanted."""

    def __init__(self, path: Path, reader: Reader, tiling: Tiling, rendering: Rendering) -> None:
        self.path, self.reader, self.tiling, self.rendering = path, reader, tiling, rendering
        self._tile_rendering: Rendering | DataError | None = None
        self._notes: list[str] = []  # Its first tile carries them.
        self._has_data = False
        self._georeference: Georeference | None = None
        try:
            self._georeference = Georeference(path)
        except (ValueError, MissingExtraError):
            if tiling.need_footprint:
                raise

    def windows(self) -> Iterator[Window]:
        frame, size = self.reader.frame, self.tiling.size
        return frame.windows(size, self.tiling.overlap) if size else iter([frame.whole()])

    def item(self, key: Key, window: Window) -> Item | None:
        """Read one tile. Give ``None`` if it is empty, or if the whole file cannot be shown."""
        self._tile_rendering = rendering = self._tile_rendering or self._choose_rendering()
        if isinstance(rendering, DataError):
            return None
        try:
            with named_errors(str(key) if self.tiling.size else self.path):
                source = self._values(window) if self.tiling.size else self.path
                if source is None:
                    return None
                item = Item(key, Picture(source, rendering), self._place(window), self._notes)
        except DataError as error:
            item = Item(key, DataError(str(error)))
        self._has_data, self._notes = True, []
        return item

    def check_was_read(self) -> None:
        """Raise the whole file's error, if a tile was wanted and none could be given."""
        if isinstance(self._tile_rendering, DataError):
            raise self._tile_rendering
        if self._has_data or not self._tile_rendering or any(self._values(w) is not None for w in self.windows()):
            return
        if self.reader.is_invisible(self.rendering):
            raise ValueError("every pixel is transparent, so there is nothing to caption")
        raise ValueError(
            f"every tile was skipped, as under {MIN_VALID_SHARE:.0%} of its pixels have data. "
            "Check the file's no-data value, mask and alpha band, or use smaller tiles"
        )

    def _choose_rendering(self) -> Rendering | DataError:
        """Give all the tiles the whole file's range of values, so that a dark one stays dark."""
        if not self.tiling.size:
            return self.rendering
        try:
            with named_errors(self.path):
                self._notes = reading_notes(self.reader, self.rendering)
                return self.reader.tile_rendering(self.rendering)
        except DataError as error:
            return error

    def _values(self, window: Window) -> np.ndarray | None:
        if self.reader.is_invisible(self.rendering, window):
            return None
        values = self.reader.read(self.rendering, window)
        return values if valid_share(values) >= MIN_VALID_SHARE else None

    def _place(self, window: Window) -> Place | None:
        try:
            return self._georeference.place(self.reader.frame.stored(window)) if self._georeference else None
        except ValueError:
            if self.tiling.need_footprint:
                raise
            return None
