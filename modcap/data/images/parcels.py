"""A parcel is a polygon's part of a scene. This finds it among the pixels, and makes a picture of it alone."""

import math
from typing import NamedTuple

import numpy as np

from modcap.data.images.ground import Ground, projecting
from modcap.data.images.rendering import empty_pixels
from modcap.data.images.windows import Window
from modcap.data.polygons import Feature, Layer, Shape

MIN_SIDE, MAX_SIDE = 16, 4096  # In pixels, of a tile or a parcel.
MIN_COVER = 0.5  # The share of a polygon that must lie on pixels with data.
_SIZE_RATIO = 4  # A model judges what is up to so many times narrower or wider than its tiles.
_WHITES = (2**8 - 1, 2**15 - 1, 2**16 - 1)
_COLOUR_SAMPLE = 10_000  # Pixels.
_MIN_FILL = 0.05  # The share of the square around it that a parcel must fill.


class Parcel(NamedTuple):
    """A feature's ``outline`` in a scene's upright pixels, and the ``share`` of the feature that is in the scene."""

    feature: Feature
    outline: Shape
    share: float

    @property
    def window(self) -> Window:
        """The pixels around it."""
        left, top, right, bottom = map(round, self.outline.bounds)
        return Window(left, top, right - left, bottom - top)

    def inside(self, window: Window) -> np.ndarray:
        """Mark the pixels of ``window`` whose middles lie in it: ``(height, width)``."""
        from rasterio import Affine
        from rasterio.features import geometry_mask

        corner = Affine.translation(window.left, window.top)
        return geometry_mask([self.outline], (window.height, window.width), corner, invert=True)

    def cover(self, inside: np.ndarray, blank: np.ndarray) -> float:
        """Give the share of its feature that lies on pixels with data, from two masks of its window."""
        return self.share * float((~blank[inside]).mean()) if inside.any() else 0

    def check_size(self, pixel_size: tuple[float, float], judged: float | None) -> None:
        """Refuse a parcel that a model cannot judge.

        Args:
            pixel_size: A pixel's width and height in metres.
            judged: The side in metres of the tiles that the model judges, if that is known.

        Raises:
            ValueError: It is mostly outside the scene, or too small, large or narrow.
        """
        (_, _, width, height), (across, down) = self.window, pixel_size
        side, length = math.sqrt(self.outline.area * across * down), max(width * across, height * down)
        if self.share < MIN_COVER:
            raise ValueError(f"only {self.share:.0%} of it lies in the scene")
        if round(self.outline.area) < MIN_SIDE**2:
            raise ValueError(f"it is too small to judge, at {self.outline.area:.0f} pixels of the {MIN_SIDE**2} needed")
        if max(width, height) > MAX_SIDE:
            raise ValueError(f"it is too large for one caption, at {width:,} x {height:,} pixels. Split it")
        if judged and not judged / _SIZE_RATIO <= side <= judged * _SIZE_RATIO:
            how = "smaller" if side < judged else "larger"
            raise ValueError(
                f"at {side:.4g} m across, it is far {how} than the tiles of {judged:.4g} m that are judged"
            )
        if side**2 < _MIN_FILL * length**2:
            raise ValueError(f"it is too narrow or scattered to judge, with {side**2:,.0f} m² over {length:,.0f} m")


def find_parcels(layer: Layer, ground: Ground) -> list[Parcel]:
    """Find the features of ``layer`` that lie in a scene, wholly or in part."""
    import shapely

    with projecting():
        if not (found := layer.within(ground.bounds(), ground.crs)):
            return []
        outlines = shapely.transform([each.shape for each in found], ground.pixels)
    outlines = shapely.make_valid(outlines, method="structure", keep_collapsed=False)
    parts = shapely.intersection(outlines, shapely.Polygon(ground.frame.whole().ring()))
    return [
        Parcel(each.feature, part.buffer(0), each.share * part.area / outline.area)
        for each, outline, part in zip(found, outlines, parts, strict=True)
        if part.area > 0
    ]


def blank_pixels(values: np.ndarray) -> np.ndarray:
    """Mark the pixels that have no data, and those of a collar that is not declared so: ``(height, width)``.

    A collar has one exact value in every band: 0 or less, or white. Dark water is never so even.
    """
    blank, numbers = empty_pixels(values), np.ma.getdata(values)
    if blank.all():
        return blank
    present = numbers[~blank] if blank.any() else numbers
    lowest, highest = float(np.nanmin(present)), float(np.nanmax(present))
    for fill, is_collar in ((lowest, lowest <= 0), (highest, highest in _WHITES)):
        if is_collar:
            blank = blank | np.logical_and.reduce([band == fill for band in np.moveaxis(numbers, 2, 0)])
    return blank


def isolated(values: np.ndarray, inside: np.ndarray, pixel_size: tuple[float, float]) -> np.ndarray:
    """Make a picture of only the ``values`` that lie ``inside``, so that a model describes no neighbour.

    It is square on the ground, and the rest of it has their median colour.
    """
    (height, width, bands), (across, down) = values.shape, pixel_size
    side = max(width * across, height * down)
    rows, columns = (min(MAX_SIDE, round(side / pixel)) for pixel in (down, across))
    own = np.ma.getdata(values)[inside]
    picture = np.full((rows, columns, bands), np.nanmedian(own[:: len(own) // _COLOUR_SAMPLE + 1], axis=0), own.dtype)
    top, left = (rows - height) // 2, (columns - width) // 2
    picture[top : top + height, left : left + width][inside] = own
    return picture
