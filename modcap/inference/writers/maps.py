"""Writers of map layers, with a polygon for each image or tile. They need the ``geo`` extra."""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modcap.errors import DataError, require
from modcap.inference.types import Place
from modcap.inference.writers.base import WRITERS, Row, Writer
from modcap.inference.writers.tables import chunks, write_joined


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
    """Writes each caption with its outline in its file's own coordinate system.

    A layer has one system, so a second goes to the layer ``captions_2``.
    """

    needs_place = True

    def __init__(self) -> None:
        require("geo", "writing .gpkg")

    def place_fields(self, place: Place) -> Row:
        return {"geometry": place.outline, "crs": place.crs}

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        from pyogrio import errors, raw

        layers: dict[str, str] = {}
        for chunk in chunks(rows):
            by_system = defaultdict(list)
            for row in chunk:
                by_system[row.pop("crs")].append(row)
            for crs, own in by_system.items():
                append = crs in layers
                layer = layers.setdefault(crs, f"captions_{len(layers) + 1}" if layers else "captions")
                shapes = np.array([_well_known_binary(row.pop("geometry")) for row in own], object)
                names = list(own[0])
                columns: list[np.ndarray] = [
                    np.array([row[name] for row in own], _column_type(own[0][name])) for name in names
                ]
                options = {"layer": layer, "driver": "GPKG", "geometry_type": "Polygon", "crs": crs, "append": append}
                try:
                    raw.write(str(path), shapes, columns, names, **options)
                except (errors.DataSourceError, errors.DataLayerError) as error:
                    raise DataError(f"{path} was not written: {error}. Make room, then add --resume.") from error


def _column_type(value: Any) -> type:
    return object if isinstance(value, str) else type(value)


def _well_known_binary(polygon: dict[str, Any]) -> bytes:
    """Encode a polygon as WKB: little-endian (1), a polygon (3) of one ring, and that ring's points."""
    (ring,) = polygon["coordinates"]
    return struct.pack("<BIII", 1, 3, 1, len(ring)) + np.array(ring, "<f8").tobytes()
