"""Cuts large images into tiles or parcels, each an item with its window and its place on the ground."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.ground import size_on_ground
from modcap.data.images.parcels import MAX_SIDE, MIN_SIDE, Parcel, find_parcels
from modcap.data.images.picture import Picture, named_errors
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Window, starts
from modcap.data.polygons import Feature, Layer, read_layer
from modcap.errors import ConfigError, DataError
from modcap.inference.scene import MIN_VALID_SHARE, Scene, open_scene
from modcap.inference.types import Item, Key, Place
from modcap.utils.console import log

Length = int | str  # Pixels; or on the ground, as in "100m".
IsWanted = Callable[[Key], bool]

_LENGTH = re.compile(r"(-?\d+)\s*(?:px)?|(\d+\.?\d*|\.\d+)\s*(m|km|ft)")
_METRES = {"m": 1, "km": 1000, "ft": 0.3048}
_WHOLE = "whole"
_LARGE = 1.5  # A file that is so many times as long as a model's tiles is cut for it.
_SAME_SCALE = 0.05  # A row keeps the pixel size of the scene's middle, and so its grid, unless it differs by more.
_GRAZE = 0.01  # Pixels. An area that reaches no further into a tile only shares its edge.


@dataclass(frozen=True)
class Tiling:
    """Says which parts of its files a job captions. ``Tiling.of`` makes one from a user's options.

    Attributes:
        size: A tile's side, or ``None`` to leave each file whole. With ``polygons``, the size that the model judges.
        overlap: How much neighbouring tiles share.
        need_footprint: Whether a file with no place on the ground is an error.
        area: Only the tiles or features that touch its polygons are kept.
        polygons: Each of its features is one picture, in place of tiles.
        model_size: The side in metres of a model's training tiles. In a georeferenced file it goes before ``size``.
    """

    size: Length | None
    overlap: Length = 0
    need_footprint: bool = False
    area: Layer | None = None
    polygons: Layer | None = None
    model_size: float | None = None

    def __post_init__(self) -> None:
        size = None if self.size is None else _normalized(self.size, "a tile's side")
        overlap = _normalized(self.overlap, "the overlap")
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "overlap", overlap)
        if overlap and self.polygons:
            raise ConfigError("each of --polygons gets one caption, so nothing overlaps. Leave out --overlap.")
        if overlap and size is None and not self.model_size:
            raise ConfigError("only tiles can overlap. Give their side too, as in --tile 256.")
        if isinstance(size, int) and not MIN_SIDE <= size <= MAX_SIDE:
            raise ConfigError(f"a tile's side must lie between {MIN_SIDE} and {MAX_SIDE} pixels, not {size}.")
        if isinstance(overlap, int):
            limit = size if isinstance(size, int) else MAX_SIDE
            if not 0 <= overlap < limit:
                raise ConfigError(f"the overlap must lie between 0 and {limit - 1} pixels, not {overlap}.")

    @classmethod
    def of(
        cls,
        files: Sequence[Path],
        tile: Length | None = None,
        overlap: Length = 0,
        area: str | Path | None = None,
        polygons: str | Path | None = None,
        *,
        ground_size: float | None = None,
        need_footprint: bool = False,
    ) -> "Tiling":
        """Read the flags of the same names, and say what a user should know of how they fit ``files``.

        Args:
            ground_size: The side in metres of the model's training tiles. With no ``tile``, it cuts larger files.
        """
        if tile is not None or not (ground_size and (polygons or any(_is_large(f, ground_size) for f in files))):
            ground_size = None
        elif not polygons:
            log(f"Cutting tiles of {ground_size:g} m, like those that the model was trained on. --tile changes that.")
        size = None if str(tile).lower() == _WHOLE else tile
        tiling = cls(size, overlap, need_footprint, read_layer(area), read_layer(polygons), ground_size)
        if area and tiling.unit == "images":
            log("With no --tile, --area keeps or leaves out each file whole.")
        tiling.check_area(files)
        return tiling

    @property
    def unit(self) -> str:
        """What it gives: ``features``, ``tiles`` or whole ``images``."""
        if self.polygons:
            return "features"
        return "tiles" if self.size or self.model_size else "images"

    def settings(self) -> dict[str, Any]:
        """Give all that decides its parts, as plain values under the names of their flags."""
        return {
            "tile": f"{self.model_size:g}m, the model's own" if self.model_size else self.size,
            "overlap": self.overlap or None,
            "area": self.area and self.area.identity(),
            "polygons": self.polygons and self.polygons.identity(),
        }

    def check_area(self, files: Sequence[Path]) -> None:
        """Name the area's features that lie in none of ``files``.

        Raises:
            DataError: All do. A file that cannot be read is left to fail by itself.
        """
        if not self.area:
            return
        found, readable = set[int](), 0
        for path in files:
            with suppress(DataError), open_scene(path, Rendering(), self.cure) as scene:
                found.update(parcel.feature.id for parcel in _parcels(self.area, scene))
                readable += 1
        if not readable:
            return
        if not found:
            raise _lies_elsewhere(self.area)
        for feature in self.area.features:
            if feature.id not in found:
                log(f"warning: {self.area}, {feature}: {_why_not_found(feature)}.")

    def items(self, files: Iterable[Path], rendering: Rendering, is_wanted: IsWanted) -> Iterator[Item]:
        """Give each wanted feature, or each wanted tile that has data, read as it is asked for.

        A file that fails as a whole gives one error, whose key has no window. So does a feature that is in no file.
        """
        number = 0
        deal = _Deal(self, list(dict.fromkeys(files)), rendering) if self.polygons else None
        for path in deal.parcels if deal else files:
            try:
                with open_scene(path, rendering, self.cure) as scene:
                    cutter = _Cutter(self, scene)
                    # Every part is numbered, even in a file that proves unreadable, so no later batch shifts.
                    for part in deal.parcels[path] if deal else cutter.windows():
                        key = _key(number, path, part)
                        number += 1
                        if is_wanted(key) and (item := cutter.item(key, part)):
                            yield item
                    cutter.check_was_read()
            except DataError as error:
                yield Item(Key(number, path), DataError(str(error)))  # Its traceback would keep the file in memory.
        if deal:
            yield from deal.failures(number, is_wanted)

    @property
    def cure(self) -> str | None:
        """What to tell a user whose file has no place on the ground, or ``None`` if it needs none."""
        if self.area or self.polygons:
            return f"Georeference it, or leave out --{'polygons' if self.polygons else 'area'}"
        if isinstance(self.size, str) or isinstance(self.overlap, str):
            return "Give the tiles in pixels, as in --tile 256"
        return "Write .json or .csv" if self.need_footprint else None


class _Cutter:
    """Cuts one scene as a ``Tiling`` says. Nothing is decoded until a part is wanted."""

    def __init__(self, tiling: Tiling, scene: Scene) -> None:
        self.tiling, self.scene, self.size = tiling, scene, tiling.size
        self.judged = None  # The side in metres of what the model judges.
        ground = scene.georeference
        if ground and tiling.polygons and tiling.size:
            pixel = math.sqrt(math.prod(ground.middle_pixel))
            self.judged = _in_pixels(tiling.size, pixel) * pixel
        if ground and tiling.model_size:
            self.judged = tiling.model_size
            self.size = f"{tiling.model_size:g}m" if max(ground.size()) > _LARGE * tiling.model_size else None
        self._was_asked = self._has_data = False
        self._error: DataError | None = None
        self._notes: list[str] = []  # Its first item carries them.

    def windows(self) -> Iterator[Window]:
        """Give the windows of the tiles that touch the area, in reading order."""
        if not self.tiling.area:
            return chain.from_iterable(self._rows())
        import shapely

        area = shapely.union_all([parcel.outline for parcel in _parcels(self.tiling.area, self.scene)])
        shapely.prepare(area)

        def touching(row: list[Window]) -> Iterator[Window]:
            left, top, width, height = np.transpose(row)
            boxes = shapely.box(left + _GRAZE, top + _GRAZE, left + width - _GRAZE, top + height - _GRAZE)
            return compress(row, shapely.intersects(area, boxes))

        return iter(()) if area.is_empty else chain.from_iterable(map(touching, self._rows()))

    def _rows(self) -> Iterator[list[Window]]:
        """Cover the image with rows of tiles. The last row and column move inwards, so that none is a sliver."""
        whole, top = self.scene.frame.whole(), 0
        if self.size is None:
            yield [whole]
            return
        while True:
            across, down = self._pixel_size(top)
            (width, overlap_x), (height, overlap_y) = self._side(across), self._side(down)
            is_last = top + height >= whole.height
            size = min(width, whole.width), min(height, whole.height)
            top = min(top, whole.height - size[1])
            yield [Window(left, top, *size) for left in starts(whole.width, width, overlap_x)]
            if is_last:
                return
            top += height - overlap_y

    def _pixel_size(self, top: int) -> tuple[float, float]:
        """Measure a row's pixels in metres. In degrees or Web Mercator, they shrink towards the poles."""
        ground = self.scene.georeference
        if not ground or (isinstance(self.size, int) and isinstance(self.tiling.overlap, int)):
            return 1, 1
        own = ground.pixel_size(Window(0, top, self.scene.frame.whole().width, 1))
        return ground.middle_pixel if np.allclose(own, ground.middle_pixel, rtol=_SAME_SCALE, atol=0) else own

    def _side(self, pixel: float) -> tuple[int, int]:
        """Give a tile's side and its overlap along one axis, on which a ``pixel`` has so many metres."""
        assert self.size
        side, overlap = (round(_in_pixels(length, pixel)) for length in (self.size, self.tiling.overlap))
        if not MIN_SIDE <= side <= MAX_SIDE:
            raise ValueError(
                f"a tile of {self.size} would have {side:,} of its pixels a side, and must have {MIN_SIDE} to "
                f"{MAX_SIDE:,}. Give --tile between {math.ceil(MIN_SIDE * pixel)}m and {int(MAX_SIDE * pixel)}m"
            )
        if overlap >= side:
            raise ValueError(f"the overlap is {overlap:,} of its pixels, and a tile only {side:,}. Lower --overlap")
        return side, overlap

    def item(self, key: Key, part: Window | Parcel) -> Item | None:
        """Read one part. Give ``None`` if it is a blank tile, or if the whole file cannot be shown."""
        if not self._was_asked and (self.size or isinstance(part, Parcel)):
            self._prepare()
        self._was_asked = True
        if self._error:
            return None
        name = f"{self.tiling.polygons}, {part.feature}" if isinstance(part, Parcel) else str(key)
        try:
            with named_errors(name if self.size or isinstance(part, Parcel) else self.scene.path):
                if (picture := self._picture(part)) is None:
                    return None
                item = Item(key, picture, self._place(part), self._notes)
        except DataError as error:
            item = Item(key, DataError(str(error)))
        self._has_data, self._notes = True, []
        return item

    def check_was_read(self) -> None:
        """Raise the whole file's error, if a part was wanted and none could be given."""
        if self._error:
            raise self._error
        if self._has_data or not self._was_asked or any(map(self.scene.tile, self.windows())):
            return
        if self.scene.is_invisible():
            raise ValueError("every pixel is transparent, so there is nothing to caption")
        raise ValueError(
            f"every tile{' in the area' if self.tiling.area else ''} was skipped, as under {MIN_VALID_SHARE:.0%} of "
            "its pixels have data. Check the file's no-data value, mask and alpha band, or use smaller tiles"
        )

    def _prepare(self) -> None:
        try:
            with named_errors(self.scene.path):
                self._notes = self.scene.prepare()
        except DataError as error:
            self._error = error

    def _picture(self, part: Window | Parcel) -> Picture | None:
        if isinstance(part, Parcel):
            return self.scene.parcel(part, self.judged)
        return self.scene.tile(part) if self.size else self.scene.whole()

    def _place(self, part: Window | Parcel) -> Place | None:
        ground = self.scene.georeference
        if isinstance(part, Parcel):
            assert self.tiling.polygons
            layer, feature = self.tiling.polygons, part.feature
            return Place(layer.in_wgs84(feature), feature.shape.__geo_interface__, layer.crs, feature.fields)
        try:
            return ground.place(self.scene.frame.stored(part)) if ground else None
        except ValueError:
            if self.tiling.need_footprint:
                raise
            return None


class _Deal:
    """Gives each feature of a tiling's polygons to the one scene that shows most of it.

    Attributes:
        parcels: Those of each scene that has any, from its top to its bottom, as a file is quickest to read.
    """

    def __init__(self, tiling: Tiling, files: Sequence[Path], rendering: Rendering) -> None:
        assert tiling.polygons
        self._layer = layer = tiling.polygons
        self._features = layer.touching(tiling.area) if tiling.area else layer.features
        self._errors: dict[Path, str] = {}
        wanted, offers = {feature.id for feature in self._features}, {}
        for path in files:
            try:
                with open_scene(path, rendering, tiling.cure) as scene:
                    offers[path] = [parcel for parcel in _parcels(layer, scene) if parcel.feature.id in wanted]
            except DataError as error:
                self._errors[path] = str(error)

        # Scenes often overlap in their collars, so only the pixels tell which one shows a feature.
        scenes_with = Counter(parcel.feature.id for parcels in offers.values() for parcel in parcels)
        best: dict[int, tuple[float, float, Path]] = {}
        for path, parcels in offers.items():
            covers = {}
            if shared := [parcel for parcel in parcels if scenes_with[parcel.feature.id] > 1]:
                with suppress(DataError), open_scene(path, rendering, tiling.cure) as scene:
                    covers = {parcel.feature.id: round(scene.cover(parcel), 2) for parcel in shared}
            for feature, _, share in parcels:
                offer = covers.get(feature.id, 0), round(share, 2), path
                if feature.id not in best or offer[:2] > best[feature.id][:2]:
                    best[feature.id] = offer
        self._dealt = best.keys()
        self.parcels = {
            path: sorted(own, key=lambda parcel: parcel.window.top)
            for path, parcels in offers.items()
            if (own := [parcel for parcel in parcels if best[parcel.feature.id][2] == path])
        }

    def failures(self, first_number: int, is_wanted: IsWanted) -> Iterator[Item]:
        """Give an error for each file that cannot be placed, and for each wanted feature that no scene got."""
        for path, message in self._errors.items():
            yield Item(Key(first_number, path), DataError(message))
        if not self._dealt:
            if not self._errors:
                error = _lies_elsewhere(self._layer) if self._features else DataError("no feature touches the --area.")
                yield Item(Key(first_number, self._layer.file), error)
            return
        lost = (feature for feature in self._features if feature.id not in self._dealt)
        for number, feature in enumerate(lost, first_number):
            if is_wanted(key := Key(number, self._layer.file, feature=feature.id)):
                yield Item(key, DataError(f"{self._layer}, {feature}: {_why_not_found(feature)}."))


def _key(number: int, path: Path, part: Window | Parcel) -> Key:
    return Key(number, path, part.window, part.feature.id) if isinstance(part, Parcel) else Key(number, path, part)


def _parcels(layer: Layer, scene: Scene) -> list[Parcel]:
    assert scene.georeference
    return find_parcels(layer, scene.georeference)


def _why_not_found(feature: Feature) -> str:
    return feature.fault or "it lies outside every scene"


def _lies_elsewhere(layer: Layer) -> DataError:
    return DataError(f"no polygon of {layer} lies in a scene. Check the files, and their coordinate systems.")


def _is_large(path: Path, ground_size: float) -> bool:
    return max(size_on_ground(path) or [0]) > _LARGE * ground_size


def _normalized(length: Length, what: str) -> Length:
    """Give a length as a number of pixels, or else in metres, as in ``"100m"``."""
    if not (found := _LENGTH.fullmatch(str(length).strip().lower())):
        raise ConfigError(
            f'{what} must be in pixels, as 256, or on the ground, as 100m, 0.5km or 300ft; not "{length}".'
        )
    return int(found[1]) if found[1] else f"{float(found[2]) * _METRES[found[3]]:g}m"


def _in_pixels(length: Length, pixel: float) -> float:
    """Count the pixels in a length, if each has so many metres."""
    return length if isinstance(length, int) else float(length.removesuffix("m")) / pixel
