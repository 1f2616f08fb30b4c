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

    def ring(self) -> list[tuple[float, float]]:
        """Give its corners as columns and rows, with the first again at the end."""
        left, top, right, bottom = self.left, self.top, self.left + self.width, self.top + self.height
        return [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]


class Frame(NamedTuple):
    """An image's size as it is stored, and its EXIF orientation."""

    width: int
    height: int
    orientation: int = 1

    @property
    def is_transposed(self) -> bool:
        """Whether the file's rows are the upright image's columns."""
        return self.orientation in _TRANSPOSED

    def whole(self) -> Window:
        """Give the window that covers all of the upright image."""
        if self.is_transposed:
            return Window(0, 0, self.height, self.width)
        return Window(0, 0, self.width, self.height)

    def windows(self, size: int, overlap: int = 0) -> Iterator[Window]:
        """Cover the upright image with squares. The last row and column move inwards, so that none is a sliver."""
        _, _, width, height = self.whole()
        for top, left in product(starts(height, size, overlap), starts(width, size, overlap)):
            yield Window(left, top, min(size, width), min(size, height))

    def strips(self, multiple: int = 1) -> Iterator[Window]:
        """Cover the upright image with strips of the file's rows, each a ``multiple`` of rows but the last."""
        rows = max(1, _STRIP_PIXELS // (self.width * multiple)) * multiple
        for start in range(0, self.height, rows):
            length = min(rows, self.height - start)
            if self.is_transposed:
                yield Window(start, 0, length, self.width)
            else:
                yield Window(0, start, self.width, length)

    def stored(self, window: Window) -> Window:
        """Find where a window of the upright image lies in the file."""
        left, top, width, height = window
        if self.is_transposed:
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
        return values.swapaxes(0, 1) if self.is_transposed else values

    def upright_points(self, points: np.ndarray) -> np.ndarray:
        """Find where stored columns and rows, ``(n, 2)``, lie in the upright image."""
        columns, rows = points.T
        if self.orientation in _MIRRORED:
            columns = self.width - columns
        if self.orientation in _FLIPPED:
            rows = self.height - rows
        return np.column_stack([rows, columns] if self.is_transposed else [columns, rows])


def starts(length: int, size: int, overlap: int) -> list[int]:
    """Give where each piece of ``size`` begins, so that they cover ``length``. The last moves inwards."""
    return [*range(0, length - size, size - overlap), max(0, length - size)]
