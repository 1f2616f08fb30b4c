"""Maps rectangles of an upright image to its file, through the EXIF orientation."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

# To be upright, a file with one of these orientations is mirrored, flipped and transposed, in that order.
_MIRRORED, _FLIPPED, _TRANSPOSED = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)
_STRIP_PIXELS = 4_000_000


class Window(NamedTuple):
    """A rectangle of an image, in pixels from its top left corner."""

    left: int
    top: int
    width: int
    height: int


class Frame(NamedTuple):
    """An image's size as it is stored, and its EXIF orientation."""

    width: int
    height: int
    orientation: int = 1

    def whole(self) -> Window:
        """Give the window that covers all of the upright image."""
        if self.orientation in _TRANSPOSED:
            return Window(0, 0, self.height, self.width)
        return Window(0, 0, self.width, self.height)

    def windows(self, size: int, overlap: int = 0) -> Iterator[Window]:
        """Cover the upright image with squares. The last row and column move inwards, so that none is a sliver."""
        _, _, width, height = self.whole()
        tops, lefts = ([*range(0, side - size, size - overlap), max(0, side - size)] for side in (height, width))
        for top, left in product(tops, lefts):
            yield Window(left, top, min(size, width), min(size, height))

    def strips(self, multiple: int = 1) -> Iterator[Window]:
        """Cover the upright image with strips of the file's rows, each a ``multiple`` of rows but the last."""
        rows = max(1, _STRIP_PIXELS // (self.width * multiple)) * multiple
        for start in range(0, self.height, rows):
            length = min(rows, self.height - start)
            if self.orientation in _TRANSPOSED:
                yield Window(start, 0, length, self.width)
            else:
                yield Window(0, start, self.width, length)

    def stored(self, window: Window) -> Window:
        """Find where a window of the upright image lies in the file."""
        left, top, width, height = window
        if self.orientation in _TRANSPOSED:
            left, top, width, height = top, left, height, width
        if self.orientation in _MIRRORED:
            left = self.width - left - width
        if self.orientation in _FLIPPED:
            top = self.height - top - height
        return Window(left, top, width, height)

    def upright(self, values: np.ndarray) -> np.ndarray:
        """Turn stored ``(height, width, bands)`` upright."""
        if self.orientation in _MIRRORED:
            values = values[:, ::-1]
        if self.orientation in _FLIPPED:
            values = values[::-1]
        return values.swapaxes(0, 1) if self.orientation in _TRANSPOSED else values
