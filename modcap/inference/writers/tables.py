"""Writers of tables, and of lines on standard output. None holds all the rows of images or tiles in memory."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from modcap.errors import require
from modcap.inference.writers.base import WRITERS, Row, Writer, one_row_per_caption, open_text
from modcap.inference.writers.columns import typed_column
from modcap.utils.console import printable

_CHUNK = 10_000


@WRITERS.register_module(".json")
class JSON(Writer):
    """Writes a JSON list with an object for each image."""

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        items = (json.dumps(row, indent=1, ensure_ascii=False).replace("\n", "\n ") for row in rows)
        write_joined(path, "[\n ", items, ",\n ", "\n]\n")


@WRITERS.register_module(".jsonl")
class JSONLines(Writer):
    """Writes a line of JSON for each image."""

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        write_joined(path, "", (json.dumps(row, ensure_ascii=False) for row in rows), "\n", "\n")


@WRITERS.register_module(".csv")
class CSV(Writer):
    """Writes a row for each caption, which a spreadsheet shows as text."""

    def __init__(self) -> None:
        # Without a byte-order mark, Excel reads the file in the machine's code page.
        self.has_mark = sys.platform == "win32"

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        rows = one_row_per_caption(rows)
        first = next(rows)
        with open_text(path) as file:
            file.write("\N{BYTE ORDER MARK}" if self.has_mark else "")
            table = csv.DictWriter(file, list(first))
            table.writerow({name: as_text(name) for name in first})
            table.writerows({key: as_text(value) for key, value in row.items()} for row in chain([first], rows))


@WRITERS.register_module(".parquet")
class Parquet(Writer):
    """Writes a row for each caption. It needs the ``parquet`` extra."""

    def __init__(self) -> None:
        require("parquet", "writing .parquet")

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        import pyarrow.parquet

        tables = map(self._table, chunks(rows))
        first = next(tables)
        with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, first.schema) as parquet:
            for table in chain([first], tables):
                parquet.write_table(table)

    def _table(self, rows: list[Row]) -> Any:
        import pyarrow

        columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in rows[0]}
        for name, dtype in self.field_types.items():
            values, nulls, in_utc = typed_column(columns[name], dtype)
            kind = pyarrow.string() if dtype == "object" else pyarrow.from_numpy_dtype(values.dtype)
            columns[name] = pyarrow.array(values, pyarrow.timestamp("ms", "UTC") if in_utc.any() else kind, nulls)
        return pyarrow.table(columns)


def print_rows(rows: Iterable[Row]) -> None:
    """Print a line for each caption, with tabs between its fields."""
    encoding = sys.stdout.encoding or "utf-8"
    for row in one_row_per_caption(rows):
        print(_encodable("\t".join("" if value is None else printable(str(value)) for value in row.values()), encoding))
    sys.stdout.flush()


def write_joined(path: Path, start: str, items: Iterator[str], separator: str, end: str) -> None:
    with open_text(path) as file:
        file.write(start + next(items))
        file.writelines(separator + item for item in items)
        file.write(end)


def chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Give a binary table's rows, some thousands at a time.

    Features come all at once, as their layer did: only all their shapes tell a layer's type of geometry.
    """
    table = (row | {"image": _encodable(row["image"], "utf-8")} for row in one_row_per_caption(rows))
    while chunk := list(islice(table, _CHUNK)):
        yield [*chunk, *table] if "feature" in chunk[0] else chunk


def _encodable(text: str, encoding: str) -> str:
    """Escape what ``encoding`` lacks, such as the bytes of a name that is not UTF-8."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_text(value: Any) -> Any:
    """Put a quote before a cell that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
