"""Large scenes as tiles."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modcap.data.base_reader import Reader
from modcap.data.images import Picture, named_errors, reading_notes
from modcap.data.readers import open_image
from modcap.data.rendering import Rendering, valid_share
from modcap.data.windows import Window
from modcap.errors import ConfigError, DataError, ModcapError
from modcap.inference.places import Georeference, Place
from modcap.inference.results import Caption

MIN_TILE, MAX_TILE = 16, 4096
MIN_VALID_SHARE = 0.1


@dataclass(frozen=True)
class Tile:
    """A captioned part of a scene.

    Attributes:
        caption: What the model says of it.
        scene: The file that it is from.
        window: Its ``left``, ``top``, ``width`` and ``height`` in pixels.
        footprint: Its outline as a GeoJSON geometry in WGS 84, or ``None`` if it has no place on the ground.
        outline: The same as a polygon in the scene's own coordinate system.
        crs: That system, as a code such as ``EPSG:32633`` or else as WKT.
    """

    caption: Caption
    scene: Path
    window: Window
    footprint: dict[str, Any] | None
    outline: dict[str, Any] | None = None
    crs: str | None = None


class Crop(NamedTuple):
    """A tile's pixels, what messages call it, and what a user should know of how its ``scene`` was read."""

    picture: Picture
    name: str
    scene: Path | None = None
    notes: Sequence[str] = ()


class Cut(NamedTuple):
    """A window of a scene. Its ``crop`` is ``None`` if it is skipped or empty."""

    crop: Crop | DataError | None
    window: Window
    place: Place | None = None


@dataclass(frozen=True)
class Tiling:
    """How scenes are cut. The attributes are the arguments of ``Captioner.tiles``."""

    size: int | None
    overlap: int
    rendering: Rendering
    need_footprint: bool
    skip: Callable[[Path, Window], bool] | None

    def __post_init__(self) -> None:
        if self.size is None:
            if self.overlap:
                raise ConfigError("only tiles can overlap. Give their side too, as in --tile 256.")
        elif not MIN_TILE <= self.size <= MAX_TILE:
            raise ConfigError(f"a tile's side must lie between {MIN_TILE} and {MAX_TILE} pixels, not {self.size}.")
        elif not 0 <= self.overlap < self.size:
            raise ConfigError(f"the overlap must lie between 0 and {self.size - 1} pixels, not {self.overlap}.")

    def cut(self, path: Path) -> Iterator[Cut | DataError]:
        """Each window of a scene, read as it is asked for, and an error if the scene as a whole has one."""
        try:
            with named_errors(path), open_image(path) as reader:
                yield from _Scene(path, reader, self).cuts()
        except DataError as error:
            yield DataError(str(error))  # Without its traceback, which would keep the scene in memory.


def tile_rendering(reader: Reader, chosen: Rendering) -> Rendering:
    """For a tile, whose bands are chosen. Tiles share the whole scene's range, so that a dark one stays dark."""
    return reader.tile_rendering(chosen)


class _Scene:
    """An open file that is being cut."""

    def __init__(self, path: Path, reader: Reader, tiling: Tiling) -> None:
        self.path, self.reader, self.tiling, self.frame = path, reader, tiling, reader.frame
        self.georeference: Georeference | None = None
        self.notes: list[str] = []  # Its first tile carries them.
        try:
            self.georeference = Georeference(path)
        except ValueError:
            if tiling.need_footprint:
                raise

    def windows(self) -> Iterator[Window]:
        size, overlap = self.tiling.size, self.tiling.overlap
        return self.frame.windows(size, overlap) if size else iter([self.frame.whole()])

    def cuts(self) -> Iterator[Cut]:
        """Every window, even of a scene that proves unreadable, so that ``skip`` never shifts the next scene's."""
        rendering: Rendering | DataError | None = None  # Nothing is decoded until a window is wanted.
        has_data = False
        for window in self.windows():
            cut = Cut(None, window)
            if not (self.tiling.skip and self.tiling.skip(self.path, window)):
                rendering = rendering or self._rendering()
                if isinstance(rendering, Rendering):
                    cut = self._cut(window, rendering)
            has_data = has_data or cut.crop is not None
            yield cut
        if isinstance(rendering, DataError):
            raise rendering
        if rendering and not has_data and all(self._values(window) is None for window in self.windows()):
            raise ValueError(self._why_empty())

    def _rendering(self) -> Rendering | DataError:
        if not self.tiling.size:
            return self.tiling.rendering
        try:
            with named_errors(self.path):
                self.notes = reading_notes(self.reader, self.tiling.rendering)
                return tile_rendering(self.reader, self.tiling.rendering)
        except DataError as error:
            return error

    def _cut(self, window: Window, rendering: Rendering) -> Cut:
        name = f"{self.path}, the tile at {window.left},{window.top}" if self.tiling.size else str(self.path)
        try:
            with named_errors(name):
                source = self._values(window) if self.tiling.size else self.path
                if source is None:
                    return Cut(None, window)
                notes, self.notes = self.notes, []
                return Cut(Crop(Picture(source, rendering), name, self.path, notes), window, self._place(window))
        except DataError as error:
            return Cut(DataError(str(error)), window)

    def _values(self, window: Window) -> np.ndarray | None:
        if self.reader.is_invisible(self.tiling.rendering, window):
            return None
        values = self.reader.read(self.tiling.rendering, window)
        return values if valid_share(values) >= MIN_VALID_SHARE else None

    def _place(self, window: Window) -> Place | None:
        try:
            return self.georeference.place(self.frame.stored(window)) if self.georeference else None
        except ValueError:
            if self.tiling.need_footprint:
                raise
            return None

    def _why_empty(self) -> str:
        if self.reader.is_invisible(self.tiling.rendering):
            return "every pixel is transparent, so there is nothing to caption"
        return (
            f"every tile was skipped, as under {MIN_VALID_SHARE:.0%} of its pixels have data. "
            "Check the file's no-data value, mask and alpha band, or use smaller tiles"
        )


def captioned_tiles(
    scenes: Iterable[Path],
    tiling: Tiling,
    caption: Callable[[Iterable[Crop | DataError | None]], Iterator[Caption | ModcapError | None]],
) -> Iterator[Tile | ModcapError]:
    """Cut ``scenes``, and put each result of ``caption`` together with its place.

    ``caption`` is given one item for each window. It reads ahead, so the places wait here without their pixels.
    """
    waiting: deque[Callable[[Caption], Tile] | DataError] = deque()

    def crops() -> Iterator[Crop | DataError | None]:
        for scene in scenes:
            for cut in tiling.cut(scene):
                if isinstance(cut, DataError):
                    waiting.append(cut)
                    continue
                place = cut.place._asdict() if cut.place else {"footprint": None}
                waiting.append(partial(Tile, scene=scene, window=cut.window, **place))
                yield cut.crop

    def tiles(results: Iterator[Caption | ModcapError | None]) -> Iterator[Tile | ModcapError]:
        for result in results:
            while isinstance(tile := waiting.popleft(), DataError):
                yield tile
            if result is not None:
                yield tile(result) if isinstance(result, Caption) else result
        yield from (error for error in waiting if isinstance(error, DataError))

    return tiles(caption(crops()))
