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
_MAX_REFLECTIONS = 24
_MIN_FILL = 0.02  # The share of the square around it that a parcel must fill.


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
        return self.share * np.count_nonzero(inside & ~blank) / max(1, np.count_nonzero(inside))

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


def mirroring(inside: np.ndarray, pixel_size: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows and columns that make a picture of only the pixels ``inside``, which is square on the ground.

    The rest is filled with their mirror images. A model would describe a neighbour, and is misled by a plain fill.
    """
    from scipy.ndimage import distance_transform_edt

    (height, width), (across, down) = inside.shape, pixel_size
    nearest = distance_transform_edt(~inside, return_distances=False, return_indices=True).reshape(2, -1)
    source, last = nearest.copy(), np.array([[height - 1], [width - 1]], np.int32)
    gaps = places = np.flatnonzero(~inside)
    points = np.array(np.divmod(gaps, width), np.int32)
    # A mirror image that misses a narrow parcel is mirrored again. One that never lands keeps the nearest pixel.
    for _ in range(_MAX_REFLECTIONS):
        points = np.abs(last - np.abs(last - np.abs(2 * nearest.take(places, axis=1) - points)))
        places = points[0] * width + points[1]
        has_landed = inside.take(places)
        source[:, gaps[has_landed]] = points[:, has_landed]
        gaps, places, points = gaps[~has_landed], places[~has_landed], points[:, ~has_landed]
    side = max(width * across, height * down)
    lacking = [min(MAX_SIDE, round(side / down)) - height, min(MAX_SIDE, round(side / across)) - width]
    rows, columns = np.pad(
        source.reshape(2, height, width), [(0, 0), *((n // 2, n - n // 2) for n in lacking)], "symmetric"
    )
    return rows, columns
