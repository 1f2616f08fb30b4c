"""Finds where an image's pixels lie on the ground."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.rasters import open_raster
from modcap.data.images.windows import Window
from modcap.inference.types import Place

Ring = list[tuple[float, float]]  # A polygon's corners, with the first again at the end.

_WGS84 = "EPSG:4326"
_EDGE_POINTS = 5
_MAX_LONGITUDE, _MAX_LATITUDE = 540, 91  # A global grid may run from 0 to 360, and overhang the poles by half a cell.
_NO_MAP = "so it has no place on a map. Write .json or .csv"
_OUTSIDE = "it lies outside the domain of its coordinate system. Check that system and its transform"


class Georeference:
    """Places a file's windows by its coordinate system, and its transform or else its ground control points.

    Raises:
        ValueError: The file has no place on the ground, and why.
    """

    def __init__(self, path: Path) -> None:
        try:
            with open_raster(path) as raster:
                self._transform, self._crs, (points, points_crs) = raster.transform, raster.crs, raster.gcps
                middle = Window(raster.width // 2, raster.height // 2, 1, 1)
        except OSError as error:  # A format that only Pillow reads.
            raise ValueError(f"it has no coordinate system, {_NO_MAP}") from error
        # GDAL gives the identity for a file with no transform.
        has_transform = not (self._transform.is_identity or self._transform.is_degenerate)
        self._points = [] if has_transform else points
        if self._points:
            self._crs = points_crs or self._crs
        if not self._crs:
            raise ValueError(f"it has no coordinate system, {_NO_MAP}")
        if not (self._crs.is_geographic or self._crs.is_projected):
            raise ValueError(f"its coordinate system is a local one, {_NO_MAP}")
        if not has_transform and len(self._points) < 3:
            raise ValueError(f"it has a coordinate system, but no transform or control points, {_NO_MAP}")
        if self._crs.is_geographic and any(point.x > 90 for point in self._points):
            for point in self._points:  # Where they straddle the antimeridian, 179 is followed by 181.
                point.x += 360 if point.x < -90 else 0
        authority = self._crs.to_authority(confidence_threshold=100)
        self._name = ":".join(authority) if authority else self._crs.to_wkt()
        self.place(middle)

    def place(self, window: Window) -> Place:
        """Give the place on the ground of a window, which is in the file's own pixels."""
        from rasterio import Env
        from rasterio._err import CPLE_BaseError
        from rasterio.errors import RasterioError

        try:
            with Env():  # Outside one, GDAL prints its errors.
                outline = self._outline(window)
                rings = list(self._in_wgs84(outline))
        except (CPLE_BaseError, RasterioError) as error:
            raise ValueError(_OUTSIDE) from error
        if not rings or not all(abs(x) <= 180 and abs(y) <= 90 for ring in rings for x, y in ring):
            raise ValueError(_OUTSIDE)
        return Place(_geometry(rings), _geometry([outline]), self._name)

    def _outline(self, window: Window) -> Ring:
        from rasterio.transform import xy

        left, top, right, bottom = window.left, window.top, window.left + window.width, window.top + window.height
        rows, columns = [top, bottom, bottom, top, top], [left, left, right, right, left]
        xs, ys = xy(self._points or self._transform, rows, columns, offset="ul")
        return [(float(x), float(y)) for x, y in zip(xs, ys, strict=True)]

    def _in_wgs84(self, outline: Ring) -> Iterator[Ring]:
        """Project an outline to WGS 84. Give one ring, or two where the antimeridian cuts it."""
        from rasterio.warp import transform, transform_geom

        # Points along the edges tell which way round the globe each edge runs.
        own_xs, own_ys = np.concatenate([np.linspace(*edge, _EDGE_POINTS) for edge in pairwise(outline)]).T
        xs, ys = np.array(transform(self._crs, _WGS84, own_xs, own_ys))
        in_degrees = not self._crs.is_geographic or np.abs(own_xs).max() <= _MAX_LONGITUDE
        if not (in_degrees and np.isfinite(xs).all() and np.abs(ys).max() <= _MAX_LATITUDE):
            return
        xs = np.unwrap(xs, period=360)
        if abs(xs[-1] - xs[0]) > 180:  # It goes round a pole, which GDAL knows how to draw.
            geometry = transform_geom(self._crs, _WGS84, {"type": "Polygon", "coordinates": [outline]}, precision=8)
            polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
            yield from (polygon[0] for polygon in polygons)
            return
        # GDAL's own cutting misses geographic systems and Web Mercator.
        corners = [*range(0, len(xs), _EDGE_POINTS), 0]
        xs, ys = xs[corners].round(8), ys[corners].round(8).clip(-90, 90)
        for turn in range(math.floor((xs.min() + 180) / 360), math.ceil((xs.max() + 180) / 360)):
            ring = list(zip((xs - 360 * turn).tolist(), ys.tolist(), strict=True))
            yield [(round(x, 8), round(y, 8)) for x, y in _clipped(_clipped(ring, 180.0), -180.0)]


def _clipped(ring: Ring, edge: float) -> Ring:
    """Keep the part of a convex ring on Greenwich's side of the longitude ``edge`` (Sutherland and Hodgman)."""
    kept = []
    for (x, y), (next_x, next_y) in pairwise(ring):
        if x / edge <= 1:
            kept.append((x, y))
        if (x - edge) * (next_x - edge) < 0:
            kept.append((edge, y + (next_y - y) * (edge - x) / (next_x - x)))
    return [*kept, kept[0]]


def _geometry(rings: list[Ring]) -> dict[str, Any]:
    """Make a GeoJSON geometry, whose rings run anticlockwise."""
    polygons = []
    for ring in rings:
        x, y = (np.array(ring) - ring[0]).T
        is_clockwise = x[:-1] @ y[1:] < x[1:] @ y[:-1]  # By the sign of the shoelace formula.
        polygons.append([ring[::-1] if is_clockwise else ring])
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}
