"""Gives a window of an image its footprint on a map."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.ground import OUTSIDE_DOMAIN, Ground, projecting
from modcap.data.images.windows import Window
from modcap.inference.types import Place

Ring = list[tuple[float, float]]  # A polygon's corners, with the first again at the end.

_WGS84 = "EPSG:4326"
_EDGE_POINTS = 5
_MAX_LONGITUDE, _MAX_LATITUDE = 540, 91  # A global grid may run from 0 to 360, and overhang the poles by half a cell.


class Georeference(Ground):
    """Gives a file's windows their places on a map. It takes and raises what ``Ground`` does."""

    def __init__(self, path: Path, cure: str = "Write .json or .csv", orientation: int = 1) -> None:
        super().__init__(path, cure, orientation)
        authority = self.crs.to_authority(confidence_threshold=100)
        self._name = ":".join(authority) if authority else self.crs.to_wkt()
        self.place(Window(self.frame.width // 2, self.frame.height // 2, 1, 1))

    def place(self, window: Window) -> Place:
        """Give the place on the ground of a window, which is in the file's own pixels."""
        with projecting():
            outline = [(x, y) for x, y in self.coordinates(window.ring()).tolist()]
            rings = list(self._in_wgs84(outline))
        if not rings or not all(abs(x) <= 180 and abs(y) <= 90 for ring in rings for x, y in ring):
            raise ValueError(OUTSIDE_DOMAIN)
        return Place(_geometry(rings), _geometry([outline]), self._name)

    def _in_wgs84(self, outline: Ring) -> Iterator[Ring]:
        """Project an outline to WGS 84. Give one ring, or two where the antimeridian cuts it."""
        from rasterio.warp import transform, transform_geom

        # Points along the edges tell which way round the globe each edge runs.
        own_xs, own_ys = np.concatenate([np.linspace(*edge, _EDGE_POINTS) for edge in pairwise(outline)]).T
        xs, ys = np.array(transform(self.crs, _WGS84, own_xs, own_ys))
        in_degrees = not self.crs.is_geographic or np.abs(own_xs).max() <= _MAX_LONGITUDE
        if not (in_degrees and np.isfinite(xs).all() and np.abs(ys).max() <= _MAX_LATITUDE):
            return
        xs = np.unwrap(xs, period=360)
        if abs(xs[-1] - xs[0]) > 180:  # It goes round a pole, which GDAL knows how to draw.
            geometry = transform_geom(self.crs, _WGS84, {"type": "Polygon", "coordinates": [outline]}, precision=8)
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
