"""Cuts the folder's scenes into the review's tiles or polygons, as ``modcap caption`` does, and finds them again."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from modcap.data.images.parcels import Parcel, find_parcels
from modcap.data.images.rendering import Rendering
from modcap.data.polygons import Feature
from modcap.errors import DataError, summarize
from modcap.inference import types
from modcap.inference.scene import open_scene
from modcap.inference.tiles import Tiling
from modcap.inference.types import Key, Place
from modcap.serve.review.items import Item
from modcap.utils.console import log, printable

Ring = Sequence[Sequence[float]]  # A polygon's corners, in a scene's pixels.


class Part(NamedTuple):
    """Says which part of its file an item is, in the columns of the table ``items``. By default it is all of it."""

    tile: int = 0
    x: int = 0
    y: int = 0
    width: int = 0
    height: int = 0
    polygon: str = ""


class Parts:
    """Cuts files as ``tiling`` says. A polygon is known by its outline, so its check outlasts a change of its id.

    Attributes:
        is_cut: Whether the items are tiles or polygons, and not whole images.
        note: Names the polygons that lie in no scene.
    """

    def __init__(self, folder: Path, tiling: Tiling, rendering: Rendering) -> None:
        self._folder, self.tiling, self._rendering = folder, tiling, rendering
        self.is_cut = tiling.unit != "images" or tiling.area is not None
        self.note: str | None = None
        self._features = _by_outline(tiling.polygons.features) if tiling.polygons else {}
        self._scenes: list[Path] = []
        self._parcels = lru_cache(maxsize=8)(self._find_parcels)

    def cut(self, paths: Sequence[Path]) -> dict[Path, list[Part]]:
        """Give each file's parts. A file that cannot be cut is one part, which will hold its error."""
        if not self.is_cut:
            return {path: [Part()] for path in paths}
        parts: dict[Path, list[Part]] = {path: [] for path in paths}
        polygon_of = {feature.id: polygon for polygon, feature in self._features.items()}

        def note_down(key: Key) -> bool:
            if key.file and key.window:
                left, top, width, height = key.window
                if key.feature is not None:  # One of less than a pixel still needs a window.
                    parts[key.file].append(Part(0, left, top, max(1, width), max(1, height), polygon_of[key.feature]))
                else:
                    side = self.tiling.size if isinstance(self.tiling.size, int) else max(width, height)
                    parts[key.file].append(Part(side, *key.window))
            return not key.window

        lost = []
        for failure in self.tiling.items(paths, self._rendering, note_down):
            if failure.key.file in parts:
                parts[failure.key.file] = parts[failure.key.file] or [Part()]
            else:
                lost.append(str(failure.picture))
        self._scenes, self.note = list(paths), None
        if lost:
            self.note = f"Some polygons are not in this review ({len(lost):,}). {summarize(lost, 3, ' ')}"
            log(self.note)
        return parts

    def feature(self, item: Item) -> Feature | None:
        return self._features.get(item.polygon)

    def label(self, item: Item) -> str | None:
        """Name an item's polygon as the page does, if it is one."""
        return printable(str(feature)) if (feature := self.feature(item)) else None

    def parcel(self, item: Item) -> Parcel:
        return self._parcels(item.name, item.stamp)[self._features[item.polygon].id]

    def groups(self, items: Iterable[Item]) -> Iterator[dict[Key, Item]]:
        """Group the items that ``pictures`` reads together, under the keys that ``key_of`` gives."""
        for _, group in groupby(items, lambda item: None if self._features else (item.file, item.name)):
            yield {self.key_of(Key(0, self._folder / i.name, i.window, self._id(i))): i for i in group}

    def key_of(self, key: Key) -> Key:
        return Key(0, key.file, key.window if key.feature is None else None, key.feature)

    def pictures(self, group: dict[Key, Item]) -> Iterator[types.Item]:
        """Read a group for a model. Which scene shows a polygon depends on all the scenes."""
        wanted = set(group)
        scenes = self._scenes if self._features else [self._folder / next(iter(group.values())).name]
        return self.tiling.items(scenes, self._rendering, lambda key: self.key_of(key) in wanted)

    def places(self, path: Path, items: Sequence[Item]) -> list[tuple[Item, Place]]:
        """Give those of one file's items that have a place on the ground, with that place."""
        if layer := self.tiling.polygons:
            features = [(item, feature) for item in items if (feature := self.feature(item))]
            return [(i, Place(layer.in_wgs84(f), f.shape.__geo_interface__, layer.crs, f.fields)) for i, f in features]
        places = []
        with suppress(DataError), open_scene(path, self._rendering, cure="Choose a table") as scene:
            assert scene.georeference
            for item in items:
                with suppress(ValueError):
                    window = scene.frame.stored(item.window or scene.frame.whole())
                    places.append((item, scene.georeference.place(window)))
        return places

    def outlines(self, items: Sequence[Item]) -> list[list[Ring]]:
        """Give what is drawn as each of one scene's items. Where two tiles overlap, they share that evenly."""
        if self._features:
            return [_rings(self.parcel(item)) for item in items]
        windows = [item.window for item in items if item.window]
        in_row = defaultdict(list)
        for window in windows:
            in_row[window.top].append((window.left, window.left + window.width))
        columns = {top: _parted(spans) for top, spans in in_row.items()}
        rows = _parted((window.top, window.top + window.height) for window in windows)
        edges = ((columns[window.top][window.left], rows[window.top]) for window in windows)
        return [
            [[(left, top), (right, top), (right, bottom), (left, bottom)]] for (left, right), (top, bottom) in edges
        ]

    def _id(self, item: Item) -> int | None:
        return feature.id if (feature := self.feature(item)) else None

    def _find_parcels(self, name: str, version: str) -> dict[int, Parcel]:
        """Find a scene's polygons by their ids. ``version`` is for the cache, which must miss once it has changed."""
        with open_scene(self._folder / name, self._rendering, self.tiling.cure) as scene:
            assert self.tiling.polygons and scene.georeference
            return {parcel.feature.id: parcel for parcel in find_parcels(self.tiling.polygons, scene.georeference)}


def _by_outline(features: Sequence[Feature]) -> dict[str, Feature]:
    """Name each usable feature by a hash of its outline, and by a number if others have the same."""
    named, counts = {}, Counter[str]()
    for feature in features:
        if not feature.fault:
            outline = hashlib.sha256(feature.shape.wkb).hexdigest()[:16]
            counts[outline] += 1
            named[f"{outline} {counts[outline]}"] = feature
    return named


def _rings(parcel: Parcel) -> list[Ring]:
    import shapely

    rings = shapely.get_rings(shapely.get_parts(parcel.outline.simplify(0.5)))
    return [shapely.get_coordinates(ring).round(1).tolist() for ring in rings]


def _parted(spans: Iterable[tuple[int, int]]) -> dict[int, list[float]]:
    """Cut spans at the middle of each overlap. They are given back by where they began."""
    parted = {start: [float(start), float(end)] for start, end in sorted(set(spans))}
    for first, second in pairwise(parted.values()):
        if second[0] < first[1]:
            first[1] = second[0] = (first[1] + second[0]) / 2
    return parted
