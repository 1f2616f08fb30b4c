"""Reads a vector file's polygons, and finds them in another coordinate system. It needs the ``geo`` extra."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modcap.data.images.ground import projecting
from modcap.errors import DataError, require, suggest, summarize

MAX_FEATURES = 5_000_000
Shape = Any  # A geometry of shapely's.

_MARGIN = 0.01  # Of a box's side. Its edges are curves in another system, which only some points of them follow.
_VAST = 30  # Degrees of longitude.
_SEGMENTS = 64  # An outline is cut into at least so many before it is projected, as its straight edges will bend.
_LEAST_ROUNDED = 2**53  # From here on, a float no longer holds every integer.
_KEPT_TYPES = ("bool", "int", "float", "datetime64")
_NOT_PROJECTED = "its coordinates cannot be projected. Check its coordinate system"


class Feature(NamedTuple):
    """One feature of a layer.

    Attributes:
        id: Its feature id, which QGIS shows as ``$id``.
        shape: Its geometry as the file has it, or ``None``.
        fields: Its attributes, as values that JSON can hold.
    """

    id: int
    shape: Shape
    fields: dict[str, Any]

    def __str__(self) -> str:
        label = next((f" ({name} {str(value)[:40]})" for name, value in self.fields.items() if value is not None), "")
        return f"feature {self.id}{label}"

    @property
    def fault(self) -> str | None:
        """Why it encloses no ground, or ``None`` if it does."""
        if self.shape is None or self.shape.is_empty:
            return "it is empty"
        if "Polygon" not in self.shape.geom_type:
            return f"it is a {self.shape.geom_type}, and no polygon. Buffer it"
        return None if self.shape.convex_hull.area > 0 else "it has no area"


class Found(NamedTuple):
    """A feature's part within some bounds, in their coordinate system, and the share of its area that this is."""

    feature: Feature
    shape: Shape
    share: float


class Layer:
    """The features of a file that pyogrio reads. ``FILE:LAYER`` names one of several layers.

    Attributes:
        file: The file itself.
        crs: The layer's coordinate system, as a code such as ``EPSG:32633`` or else as WKT.
        field_types: NumPy's name for the type of each field. It is ``object`` for text, and for what is given as text.

    Raises:
        DataError: The file cannot be read, or has no polygons or no coordinate system.
    """

    def __init__(self, name: str | Path) -> None:
        require("geo", f"reading {name}")
        import shapely

        self.name, (self.file, layer) = str(name), _file_and_layer(name)
        if not self.file.exists():  # GDAL would also take an address, or a database's connection.
            raise DataError(f"{name} does not exist. Name a file of polygons, such as a GeoPackage or a shapefile.")
        self.crs, self.field_types, self.features = _read(self.file, layer)
        self._usable = [feature for feature in self.features if not feature.fault]
        if not self._usable:
            example = f": {self.features[0]}: {self.features[0].fault}" if self.features else ""
            raise DataError(f"{name} has no polygons{example}.")
        self._shapes = _repaired(shapely.force_2d([feature.shape for feature in self._usable]))
        self._index = shapely.STRtree(self._shapes)
        self._check_system()

    def __str__(self) -> str:
        return self.name

    def _check_system(self) -> None:
        from rasterio.crs import CRS

        if not self.crs:
            raise DataError(f"{self} has no coordinate system. Assign it one; a shapefile keeps that in its .prj file.")
        self._is_geographic = CRS.from_user_input(self.crs).is_geographic
        west, south, east, north = self.bounds()
        if self._is_geographic and (max(-west, east) > 360 or max(-south, north) > 90):
            raise DataError(
                f"{self} is said to be in degrees, but reaches x {east:.8g} and y {north:.8g}. "
                "Assign it its true coordinate system, and see that x comes before y."
            )

    def bounds(self) -> list[float]:
        import shapely

        return shapely.total_bounds(self._shapes).tolist()

    def identity(self) -> str:
        """Give a text that changes whenever the features do."""
        hasher = hashlib.sha256(self.crs.encode())
        for id, shape, fields in self.features:
            hasher.update(json.dumps([id, None if shape is None else shape.wkb_hex, fields]).encode())
        return f"{self.file.name} (as it then was: {hasher.hexdigest()[:12]})"

    def within(self, bounds: Sequence[float], crs: Any) -> list[Found]:
        """Find the features that reach into ``bounds``, which are in the system ``crs``, in the layer's order.

        They are cut before they are projected, as the far side of the globe has no place in a local system.
        """
        import shapely
        from rasterio.warp import transform

        def projected(points: np.ndarray) -> np.ndarray:
            return np.column_stack(transform(self.crs, crs, *points.T))

        with projecting(f"it has no place in the coordinate system of {self}. Check both files' systems"):
            region = self._region(bounds, crs)
            near = np.sort(self._index.query(region, "intersects"))
            parts = _repaired(shapely.intersection(self._shapes[near], region))
            near, parts = near[shapely.area(parts) > 0], parts[shapely.area(parts) > 0]
            if not len(near):
                return []
            shares = shapely.area(parts) / shapely.area(self._shapes[near])
            shapes = shapely.transform(shapely.segmentize(parts, shapely.length(parts) / _SEGMENTS), projected)
        return [Found(self._usable[n], *each) for n, *each in zip(near, shapes, shares.tolist(), strict=True)]

    def _region(self, bounds: Sequence[float], crs: Any) -> Shape:
        """Give a shape in the layer's own system that covers ``bounds``, which are in ``crs``."""
        import shapely
        from rasterio.crs import CRS
        from rasterio.warp import transform_bounds

        is_vast = CRS.from_user_input(crs).is_geographic and bounds[2] - bounds[0] > _VAST
        if is_vast and not self._is_geographic:  # They do not fit in a local system, but the layer fits in theirs.
            return shapely.box(*self.bounds())
        west, south, east, north = transform_bounds(crs, self.crs, *bounds)
        if not np.isfinite([west, south, east, north]).all():
            return shapely.Polygon()
        east += 360 if east < west else 0  # The bounds cross the antimeridian.
        turns = np.array([-360, 0, 360] if self._is_geographic else [0])
        boxes = shapely.box(west + turns, south, east + turns, north)
        return shapely.union_all(shapely.buffer(boxes, _MARGIN * (north - south), join_style="mitre"))

    def touching(self, area: "Layer") -> list[Feature]:
        """List the features that share some ground with ``area``."""
        import shapely

        shapes = _repaired([found.shape for found in area.within(self.bounds(), self.crs)])
        own, other = self._index.query(shapes, "intersects")[::-1]
        overlaps = shapely.area(shapely.intersection(self._shapes[own], shapes[other]))
        # Projecting leaves a sliver between two polygons that share only an edge.
        return [self._usable[n] for n in np.unique(own[overlaps > 1e-4 * shapely.area(self._shapes[own])])]

    def in_wgs84(self, feature: Feature) -> dict[str, Any]:
        """Give a feature's geometry as GeoJSON has it: in degrees, anticlockwise, and cut at the antimeridian."""
        import shapely
        from rasterio.warp import transform_geom

        with projecting(_NOT_PROJECTED):
            projected = shapely.geometry.shape(transform_geom(self.crs, "EPSG:4326", feature.shape))
        return shapely.geometry.mapping(shapely.orient_polygons(projected))


def read_layer(name: str | Path | None) -> Layer | None:
    """Read the layer that an option names, if it was given."""
    return None if name is None else Layer(name)


def _file_and_layer(name: str | Path) -> tuple[Path, str | None]:
    """Part ``FILE:LAYER``. A file of that very name wins."""
    whole = Path(name).expanduser()
    file, _, layer = whole.name.rpartition(":")
    if whole.exists() or not file or not (whole.parent / file).exists():
        return whole, None
    return whole.parent / file, layer


def _repaired(shapes: np.ndarray | Sequence[Shape]) -> np.ndarray:
    """Give valid polygons for ``shapes``, which may cross themselves or have lines among their parts."""
    import shapely

    valid = shapely.make_valid(np.asarray(shapes, object), method="structure", keep_collapsed=False)
    mixed = shapely.get_type_id(valid) == shapely.GeometryType.GEOMETRYCOLLECTION
    valid[mixed] = shapely.buffer(valid[mixed], 0)
    return valid


def _read(file: Path, layer: str | None) -> tuple[str, dict[str, str], list[Feature]]:
    """Give a layer's coordinate system, the types of its fields, and its features."""
    import shapely
    from pyogrio import raw

    source = str(file.absolute())
    with _named_errors(file):
        layer = _chosen_layer(file, layer)
        options = {"return_fids": True, "datetime_as_string": True, "max_features": MAX_FEATURES + 1}
        meta, ids, geometries, columns = raw.read(source, layer=layer, **options)
    if len(ids) > MAX_FEATURES:
        raise DataError(f"{file} has over {MAX_FEATURES:,} features. Save those that you need to a file of their own.")
    shapes = shapely.from_wkb(geometries, on_invalid="fix")
    mixed = (shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION) & (shapely.area(shapes) > 0)
    shapes[mixed] = _repaired(shapes[mixed])  # KML keeps a polygon together with the point of its label.
    types, values = {}, []
    for name, kind, column in zip(meta["fields"], meta["dtypes"], columns, strict=True):
        if kind == "int64" and column.dtype.kind == "f" and (np.abs(column) >= _LEAST_ROUNDED).any():
            column = _exact_integers(file, layer, name, ids, nulls=np.isnan(column))
        types[name] = kind if kind.startswith(_KEPT_TYPES) else "object"
        values.append([_plain(cell, kind) for cell in column.tolist()])
    if len(np.unique(ids)) < len(ids):  # GDAL lets the lines of a GeoJSON sequence share an id.
        ids = np.arange(len(ids))
    rows = zip(ids.tolist(), shapes, *values, strict=True)
    return meta["crs"], types, [Feature(id, shape, dict(zip(types, cells, strict=True))) for id, shape, *cells in rows]


def _exact_integers(file: Path, layer: str, field: str, ids: np.ndarray, nulls: np.ndarray) -> np.ndarray:
    """Read a field again without its nulls, for which pyogrio makes floats of it. Those would round a long number."""
    from pyogrio import raw

    has_value = '"{}" IS NOT NULL'.format(field.replace('"', '""'))
    with _named_errors(file):
        options = {"columns": [field], "where": has_value, "read_geometry": False, "return_fids": True}
        _, found, _, (numbers,) = raw.read(str(file.absolute()), layer=layer, **options)
    column, places = np.full(len(ids), None), np.flatnonzero(~nulls)
    # An index on the field may give them in another order.
    column[places[np.argsort(ids[places], kind="stable")]] = numbers[np.argsort(found, kind="stable")].tolist()
    return column


def _chosen_layer(file: Path, wanted: str | None) -> str:
    """Give the layer that was named, or else the only one that may have polygons."""
    import pyogrio

    kinds = {name: kind for name, kind in pyogrio.list_layers(str(file.absolute())).tolist() if kind}
    if wanted is not None:
        if wanted not in kinds:
            raise DataError(f'{file} has no layer "{wanted}". {suggest(wanted, kinds)}')
        return wanted
    names = [name for name, kind in kinds.items() if "Point" not in kind and "Line" not in kind] or list(kinds)
    if not names:
        raise DataError(f"{file} has no geometry. Name a file of polygons, such as a GeoPackage or a shapefile.")
    if len(names) > 1:
        raise DataError(f"{file} has the layers {summarize(names, 20)}. Name one, as in {file}:{names[0]}")
    return names[0]


@contextmanager
def _named_errors(file: Path) -> Iterator[None]:
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL warns of all that it mends.
            yield
    except (DataSourceError, DataLayerError, UnicodeError) as error:
        reason = str(error).partition("; It might help")[0].rstrip(".")
        raise DataError(f"{file} cannot be read as polygons: {reason}. Save it again as a GeoPackage.") from error


def _plain(cell: Any, declared: str) -> Any:
    """Give a field's value as JSON can hold it. pyogrio makes floats of a column of integers that has a null."""
    if isinstance(cell, float):
        if not math.isfinite(cell):
            return None
        if declared == "float32":  # As a double, 0.1 would be 0.10000000149.
            return float(str(np.float32(cell)))
        return bool(cell) if declared == "bool" else int(cell) if declared.startswith("int") else cell
    if isinstance(cell, np.ndarray | list | dict):
        return json.dumps(cell.tolist() if isinstance(cell, np.ndarray) else cell, ensure_ascii=False)
    if isinstance(cell, bytes):
        return cell.hex()
    return cell if isinstance(cell, str | int | None) else str(cell)
