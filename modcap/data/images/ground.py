"""Ties an image's pixels to the ground: their coordinates, and their size in metres."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from modcap.data.images.formats import open_image
from modcap.data.images.picture import named_errors
from modcap.data.images.rasters import open_raster
from modcap.data.images.windows import Frame, Window
from modcap.errors import DataError

OUTSIDE_DOMAIN = "it lies outside the domain of its coordinate system. Check that system and its transform"
_GEOCENTRIC = "EPSG:4978"  # In metres from the Earth's centre. It has no seam, no pole and no distortion.
_EDGE_POINTS = 21
_SAMPLE_SIZE = 100


class Ground:
    """Places a file's pixels by its coordinate system, and its transform or else its ground control points.

    Args:
        cure: What to tell a user to do if the file has no place.
        orientation: The file's EXIF orientation.

    Raises:
        ValueError: The file has no place on the ground, and why.
    """

    def __init__(self, path: Path, cure: str = "Georeference it", orientation: int = 1) -> None:
        no_map = f"so it has no place on a map. {cure}"
        try:
            with open_raster(path) as raster:
                transform, self.crs, (points, points_crs) = raster.transform, raster.crs, raster.gcps
                self.frame = Frame(raster.width, raster.height, orientation)
        except OSError as error:  # A format that only Pillow reads.
            raise ValueError(f"it has no coordinate system, {no_map}") from error
        # GDAL gives the identity for a file with no transform.
        has_transform = not (transform.is_identity or transform.is_degenerate)
        points = [] if has_transform else points
        if points:
            self.crs = points_crs or self.crs
        if not self.crs:
            raise ValueError(f"it has no coordinate system, {no_map}")
        if not (self.crs.is_geographic or self.crs.is_projected):
            raise ValueError(f"its coordinate system is a local one, {no_map}")
        if not has_transform and len(points) < 3:
            raise ValueError(f"it has a coordinate system, but no transform or control points, {no_map}")
        if self.crs.is_geographic and any(point.x > 90 for point in points):
            for point in points:  # Where they straddle the antimeridian, 179 is followed by 181.
                point.x += 360 if point.x < -90 else 0
        self._transform = points or transform

    def coordinates(self, points: np.ndarray | Sequence[tuple[float, float]]) -> np.ndarray:
        """Give the x and y, in the file's own system, of columns and rows as it stores them. Both are ``(n, 2)``."""
        from rasterio.transform import xy

        columns, rows = np.transpose(points)
        return np.column_stack(xy(self._transform, rows, columns, offset="ul"))

    def pixels(self, coordinates: np.ndarray) -> np.ndarray:
        """Give the columns and rows, in the upright image, of x and y in the file's own system."""
        from rasterio.transform import rowcol

        xs, ys = coordinates.T
        if self.crs.is_geographic:  # The file may call 200 degrees what others call -160.
            west, _, east, _ = self.bounds()
            xs = xs - 360 * np.round((xs - (west + east) / 2) / 360)
        rows, columns = rowcol(self._transform, xs, ys, op=np.positive)  # By default it would round them down.
        return self.frame.upright_points(np.column_stack([columns, rows]))

    def bounds(self) -> tuple[float, float, float, float]:
        """Give the least x and y and the greatest x and y of the image, in its own system."""
        corners = Window(0, 0, self.frame.width, self.frame.height).ring()
        outline = self.coordinates(np.concatenate([np.linspace(*edge, _EDGE_POINTS) for edge in pairwise(corners)]))
        (west, south), (east, north) = outline.min(axis=0).tolist(), outline.max(axis=0).tolist()
        return west, south, east, north

    def pixel_size(self, window: Window) -> tuple[float, float]:
        """Measure the width and height in metres of the pixel in the middle of a window of the upright image.

        These are true metres on the ellipsoid, whatever the system's units and however it distorts.
        """
        from rasterio.warp import transform

        left, top, width, height = self.frame.stored(window)
        x, y = left + width / 2, top + height / 2
        with projecting():
            xs, ys = self.coordinates([(x - 0.5, y), (x + 0.5, y), (x, y - 0.5), (x, y + 0.5)]).T
            ends = np.transpose(transform(self.crs, _GEOCENTRIC, xs, ys, np.zeros(4)))
        if not np.isfinite(ends).all():
            raise ValueError(OUTSIDE_DOMAIN)
        across, down = np.linalg.norm(ends[1::2] - ends[::2], axis=1).tolist()
        return (down, across) if self.frame.is_transposed else (across, down)

    @cached_property
    def middle_pixel(self) -> tuple[float, float]:
        """The ``pixel_size`` in the middle of the image."""
        return self.pixel_size(self.frame.whole())

    def size(self) -> tuple[float, float]:
        """Measure the width and height of the upright image in metres."""
        (_, _, width, height), (across, down) = self.frame.whole(), self.middle_pixel
        return width * across, height * down


@contextmanager
def projecting(problem: str = OUTSIDE_DOMAIN) -> Iterator[None]:
    """Turn GDAL's failure to project coordinates into a ``ValueError`` that says ``problem``."""
    from rasterio import Env
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import RasterioError

    try:
        with Env():  # Outside one, GDAL prints its errors.
            yield
    except (CPLE_BaseError, RasterioError) as error:
        raise ValueError(problem) from error


def size_on_ground(path: Path) -> tuple[float, float] | None:
    """Measure a file's width and height in metres, or give ``None`` if it has no place on the ground."""
    with suppress(DataError), named_errors(path), open_image(path) as reader:
        if reader.is_georeferenced:
            return Ground(path).size()
    return None


def typical_ground_size(images: Sequence[Path]) -> float | None:
    """Give the median side in metres of a sample of ``images``, or ``None`` unless most are georeferenced."""
    sample = images[:: max(1, len(images) // _SAMPLE_SIZE)]
    sides = [(size[0] * size[1]) ** 0.5 for size in map(size_on_ground, sample) if size]
    return float(f"{median(sides):.4g}") if 2 * len(sides) > len(sample) else None
