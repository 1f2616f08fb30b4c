"""Writers of map layers, with a polygon for each image, tile or feature. They need the ``geo`` extra."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from modcap.errors import DataError, require
from modcap.inference.types import Place
from modcap.inference.writers.base import WRITERS, Row, Writer, with_runners_up
from modcap.inference.writers.columns import Column, typed_column
from modcap.inference.writers.legend import Swatch, legend, qgis_style
from modcap.inference.writers.tables import chunks, write_joined

_UNKNOWN_ZONE, _UTC = 0, 100  # As GDAL numbers time zones.


@WRITERS.register_module(".geojson")
class GeoJSON(Writer):
    """Writes each caption with its footprint in WGS 84."""

    needs_place = True

    def __init__(self) -> None:
        require("geo", "writing .geojson")

    def place_fields(self, place: Place) -> Row:
        return {"geometry": place.footprint}

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        features = ({"type": "Feature", "geometry": row.pop("geometry"), "properties": row} for row in rows)
        items = (json.dumps(feature, ensure_ascii=False) for feature in features)
        write_joined(path, '{"type": "FeatureCollection", "features": [', items, ", ", "]}")


@WRITERS.register_module(".gpkg")
class GeoPackage(Writer):
    """Writes each caption with its outline in its file's own coordinate system, and a style for QGIS.

    A layer has one system, so a second goes to the layer ``captions_2``.
    """

    needs_place = True

    def __init__(self) -> None:
        require("geo", "writing .gpkg")

    def place_fields(self, place: Place) -> Row:
        return {"geometry": place.outline, "crs": place.crs}

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        layers: dict[str, tuple[str, list[str]]] = {}  # Each system's layer, with its fields.
        captions, best = Counter[str](), 0.0
        for chunk in chunks(map(with_runners_up, rows)):  # A polygon for a runner-up would hide the best caption's.
            captions.update(row["caption"] for row in chunk)
            best = max(best, *(row.get("confidence") or 0 for row in chunk))
            by_system = defaultdict(list)
            for row in chunk:
                by_system[row.pop("crs")].append(row)
            for crs, own in by_system.items():
                shapes, kind = _geometries([row.pop("geometry") for row in own])
                append, name = crs in layers, f"captions_{len(layers) + 1}" if layers else "captions"
                name, fields = layers.setdefault(crs, (name, list(dict.fromkeys(chain.from_iterable(own)))))
                options = {"geometry_type": kind, "promote_to_multi": "Multi" in kind, "crs": crs, "append": append}
                _write(path, name, _columns(own, fields, self.field_types), shapes, **options)
        styles = [_style(name, legend(captions, best)) for name, _ in layers.values()]
        _write(path, "layer_styles", _columns(styles, styles[0], {}))


def _columns(rows: list[Row], fields: Iterable[str], types: Mapping[str, str]) -> dict[str, Column]:
    return {name: typed_column([row.get(name) for row in rows], types.get(name)) for name in fields}


def _write(path: Path, layer: str, columns: Mapping[str, Column], shapes: Any = None, **options: Any) -> None:
    from pyogrio import errors, raw

    values, nulls, _ = zip(*columns.values(), strict=True)
    zones = {name: np.where(column.in_utc, _UTC, _UNKNOWN_ZONE) for name, column in columns.items()}
    try:
        raw.write(str(path), shapes, values, list(columns), nulls, layer, "GPKG", gdal_tz_offsets=zones, **options)
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise DataError(f"{path} was not written: {error}. Make room, then add --resume.") from error


def _geometries(geometries: list[dict[str, Any]]) -> tuple[np.ndarray, str]:
    """Encode GeoJSON geometries as WKB, and name the type of a layer that holds them all."""
    import shapely

    shapes = [shapely.geometry.shape(geometry) for geometry in geometries]
    kind = "Polygon" if all(shape.geom_type == "Polygon" for shape in shapes) else "MultiPolygon"
    return shapely.to_wkb(shapes, flavor="iso"), f"{kind} Z" if shapely.has_z(shapes).any() else kind


def _style(layer: str, swatches: list[Swatch]) -> Row:
    """Give the row of the table ``layer_styles`` from which QGIS takes a layer's style as it opens it."""
    return {
        "f_table_catalog": "",
        "f_table_schema": "",
        "f_table_name": layer,
        "f_geometry_column": "geom",
        "styleName": layer,
        "styleQML": qgis_style(swatches),
        "styleSLD": "",
        "useAsDefault": True,
        "description": "Coloured by modcap",
        "owner": "",
        "ui": "",
        "update_time": None,
    }
