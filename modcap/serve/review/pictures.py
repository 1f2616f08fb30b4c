"""Reads the collection's images, tiles and overviews as the model sees them. No file is ever changed."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from PIL import Image

from modcap.data.images.formats import PillowReader, open_image
from modcap.data.images.parcels import MAX_SIDE
from modcap.data.images.picture import Picture, named_errors, resize_longest
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Frame, Window
from modcap.errors import DataError
from modcap.inference.scene import open_scene
from modcap.serve.review.items import Item
from modcap.serve.review.parts import Parts
from modcap.serve.review.scan import is_inside, stamp

_PART = 2048  # The side of the windows in which an overview is read.


class Pictures:
    """Reads the files of the items in ``folder``."""

    def __init__(self, folder: Path, rendering: Rendering, parts: Parts) -> None:
        self._folder, self._rendering, self._parts, self._decoding = folder, rendering, parts, threading.Lock()
        self._scene = lru_cache(maxsize=2)(self._read_scene)

    def picture(self, item: Item, side: int | None = None) -> Image.Image:
        """Read an item as a model sees it, with at most ``side`` pixels on its longer side."""
        with self.file_of(item) as path:
            if item.polygon:
                with open_scene(path, self._rendering) as scene:
                    image = scene.parcel(self._parts.parcel(item), None).rgb
            else:
                image = self._tile(path, item.window) if item.window else self._whole(path, side)
        return _at_most(image, side)

    def shown(self, item: Item, side: int) -> Image.Image:
        """Read an item for a person, who sees a polygon in its place, with what lies around it dimmed."""
        if not (item.polygon and item.window) or max(item.window[2:]) > MAX_SIDE:
            return self.picture(item, side)
        with self.file_of(item) as path:
            image, inside = self._tile(path, item.window), self._parts.parcel(item).inside(item.window)
        return _at_most(Image.composite(image, image.point(lambda shade: shade // 4), Image.fromarray(inside)), side)

    def size(self, item: Item) -> tuple[int, int]:
        """Give the width and height of the item's whole file."""
        with self.file_of(item) as path, open_image(path) as reader:
            return reader.frame.whole()[2:]

    def overview(self, item: Item, side: int) -> Image.Image:
        """Shrink the item's whole file to ``side`` pixels. It is read in parts, if its format allows that."""
        width, height = self.size(item)
        with self.file_of(item) as path:
            scale = min(1, side / max(width, height))
            overview = Image.new("RGB", (max(1, round(width * scale)), max(1, round(height * scale))))
            for part in Frame(width, height).windows(_PART):
                left, top, right, bottom = (round(edge * scale) for edge in _box(part))
                overview.paste(self._tile(path, part).resize((max(1, right - left), max(1, bottom - top))), (left, top))
        return overview

    @contextmanager
    def file_of(self, item: Item) -> Iterator[Path]:
        """Give the path to read. Afterwards, raise an error if what lay there was not the item's own picture."""
        if not is_inside(path := self._folder / item.name, self._folder):
            raise DataError(f"{item.name} has become a link to a file outside the folder.")
        with named_errors(item.name):
            yield path
        if stamp(path) != item.stamp:
            raise DataError(f"{item.name} has just changed. Try again.")

    def _whole(self, path: Path, side: int | None) -> Image.Image:
        if side and path.is_file():
            with suppress(OSError), Image.open(path, formats=["JPEG"]) as image:
                image.draft(None, (side, side))  # A JPEG decodes several times as fast at a fraction of its size.
                return Picture(image, self._rendering).rgb
        return Picture(path, self._rendering).rgb

    def _tile(self, path: Path, window: Window) -> Image.Image:
        with self._decoding:
            scene = self._scene(path, stamp(path))
        if isinstance(scene, Image.Image):
            return scene.crop(_box(window))
        with open_image(path) as reader:
            return scene.render(reader.read(self._rendering, window))

    def _read_scene(self, path: Path, version: str) -> Image.Image | Rendering:
        """Give the picture, if the file can only be decoded whole; or else the rendering of its windows.

        ``version`` is there for the cache, which must miss once the file has changed.
        """
        with open_image(path) as reader:
            rendering = reader.tile_rendering(self._rendering)
            return rendering.render(reader.read(self._rendering)) if isinstance(reader, PillowReader) else rendering


def as_jpeg(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return content.getvalue()


def _at_most(image: Image.Image, side: int | None) -> Image.Image:
    return resize_longest(image, side) if side and max(image.size) > side else image


def _box(window: Window) -> tuple[int, int, int, int]:
    return window.left, window.top, window.left + window.width, window.top + window.height
