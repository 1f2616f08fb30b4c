"""Rows of captions as a file of each format, or as lines of standard output. None holds all the rows at once."""

import csv
import json
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from modcap.errors import ConfigError, DataError
from modcap.utils.console import printable

Row = dict[str, Any]

MAPS = (".geojson", ".gpkg")
_LIBRARIES = {".parquet": ("pyarrow", "parquet"), ".gpkg": ("pyogrio", "geo"), ".geojson": ("rasterio", "geo")}
_CHUNK = 10_000


def check_output(path: Path) -> None:
    """Refuse, before any work, a format that could not be written at its end."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise ConfigError(f"--output {path}: expected a file that ends in {', '.join(_WRITERS)}.")
    if suffix in _LIBRARIES and not find_spec(_LIBRARIES[suffix][0]):
        library, extra = _LIBRARIES[suffix]
        raise ConfigError(f'writing {suffix} needs {library}. In modcap\'s folder, run: pip install ".[{extra}]"')


def write_rows(path: Path, suffix: str, rows: Iterable[Row]) -> None:
    """Write a new file in the format of ``suffix``. There is at least one row."""
    _WRITERS[suffix.lower()](path, iter(rows))


def print_rows(rows: Iterable[Row]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for row in _one_row_per_caption(rows):
        print(_encodable("\t".join(printable(str(value)) for value in row.values()), encoding))
    sys.stdout.flush()


def _write_json(path: Path, rows: Iterator[Row]) -> None:
    items = (json.dumps(row, indent=1, ensure_ascii=False).replace("\n", "\n ") for row in rows)
    _write_joined(path, "[\n ", items, ",\n ", "\n]\n")


def _write_json_lines(path: Path, rows: Iterator[Row]) -> None:
    _write_joined(path, "", (json.dumps(row, ensure_ascii=False) for row in rows), "\n", "\n")


def _write_geojson(path: Path, rows: Iterator[Row]) -> None:
    features = ({"type": "Feature", "geometry": row.pop("geometry"), "properties": row} for row in rows)
    items = (json.dumps(feature, ensure_ascii=False) for feature in features)
    _write_joined(path, '{"type": "FeatureCollection", "features": [', items, ", ", "]}")


def _write_csv(path: Path, rows: Iterator[Row]) -> None:
    rows = _one_row_per_caption(rows)
    first = next(rows)
    with _open_text(path) as file:
        if sys.platform == "win32":  # Without this mark, Excel reads the file in the machine's code page.
            file.write("\N{BYTE ORDER MARK}")
        writer = csv.DictWriter(file, list(first))
        writer.writeheader()
        writer.writerows({key: _as_text(value) for key, value in row.items()} for row in chain([first], rows))


def _write_parquet(path: Path, rows: Iterator[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    tables = map(pyarrow.Table.from_pylist, _chunks(rows))
    first = next(tables)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_geopackage(path: Path, rows: Iterator[Row]) -> None:
    """A layer has one coordinate system, so scenes in a second one go to ``captions_2``."""
    from pyogrio import errors, raw

    layers: dict[str, str] = {}
    for chunk in _chunks(rows):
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


_WRITERS: dict[str, Callable[[Path, Iterator[Row]], None]] = {
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".geojson": _write_geojson,
    ".gpkg": _write_geopackage,
}


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _write_joined(path: Path, start: str, items: Iterator[str], separator: str, end: str) -> None:
    with _open_text(path) as file:
        file.write(start + next(items))
        file.writelines(separator + item for item in items)
        file.write(end)


def _one_row_per_caption(rows: Iterable[Row]) -> Iterator[Row]:
    """For tables, in which an image's alternatives follow its best caption."""
    for row in rows:
        best = {key: value for key, value in row.items() if key != "alternatives"}
        yield best
        yield from (best | other for other in row.get("alternatives", []))


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """A binary table's rows, some thousands at a time."""
    table = (row | {"image": _encodable(row["image"], "utf-8")} for row in _one_row_per_caption(rows))
    while chunk := list(islice(table, _CHUNK)):
        yield chunk


def _encodable(text: str, encoding: str) -> str:
    """What ``encoding`` lacks, such as the bytes of a name that is not UTF-8, becomes an escape."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _column_type(value: Any) -> type:
    return object if isinstance(value, str) else type(value)


def _well_known_binary(polygon: dict[str, Any]) -> bytes:
    """Little-endian (1), a polygon (3) of one ring, and that ring's points."""
    (ring,) = polygon["coordinates"]
    return struct.pack("<BIII", 1, 3, 1, len(ring)) + np.array(ring, "<f8").tobytes()
