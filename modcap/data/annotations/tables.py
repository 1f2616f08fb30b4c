"""A table of any file type as rows. CSV, TSV and Excel files are read here."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from modcap.data.annotations.columns import plain_name
from modcap.data.annotations.json_files import is_json_lines, json_lines, json_rows, parse_json
from modcap.data.annotations.parquet import parquet_rows
from modcap.data.annotations.rows import IsHeader, Row, text_of
from modcap.data.names import has_image_suffix
from modcap.errors import DataError, some
from modcap.utils.files import read_text

_HEADER_WITHIN = 50
_DELIMITERS = ",\t;|"
# `modcap caption` and spreadsheets put this apostrophe before a cell that would be run as a formula.
_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")

_Lines = Iterator[tuple[int, Sequence[Any]]]  # Each row's number and cells.


def read_rows(path: Path, is_header: IsHeader, advice: str, with_images: bool = False) -> Iterable[Row]:
    """The rows below the first one that ``is_header``. Empty rows are left out.

    Args:
        advice: What to tell the user if there is no such header.
        with_images: Keep the bytes of embedded images.
    """
    if is_json_lines(path):
        return json_lines(path)
    match path.suffix.lower():
        case ".json":
            return json_rows(parse_json(path.read_bytes(), str(path)), path, is_header)
        case ".parquet":
            return parquet_rows(path, with_images)
        case ".xlsx" | ".xlsm":
            readings = _sheets(path)
        case ".csv" | ".tsv" | ".txt":
            readings = _splits(path)
        case _:
            raise DataError(f"{path}: expected a .csv, .tsv, .txt, .xlsx, .json, .jsonl or .parquet file.")

    headers, seen = {}, []
    for name, lines in readings.items():
        above: list[tuple[int, list[str]]] = []
        for number, cells in islice(lines, _HEADER_WITHIN):
            names = [text_of(cell) for cell in cells]
            seen.append(list(filter(None, names)))
            if is_header(names):
                _check_title(above, names, path)
                headers[name] = names
                break
            above.append((number, names))
    if not headers:
        widest = some([name[:30] for name in max(seen, key=len, default=[])], 8) or "nothing"
        raise DataError(f"{path}: no header row has an image and a caption column (found: {widest}). {advice}")
    is_workbook = path.suffix.lower().startswith(".xls")
    if len(headers) > 1 and is_workbook:
        raise DataError(f"{path}: the sheets {some(list(headers))} all hold captions. Put them on one sheet.")
    name, header = next(iter(headers.items()))
    while not header[-1]:
        header.pop()
    body = list(_below(header, readings[name], path))
    if not is_workbook:
        _check_separators(body, header, is_header, name, path)
    return [Row(f"row {number}", list(zip_longest(header, texts, fillvalue=""))) for number, texts in body]


def has_header(path: Path, is_header: IsHeader) -> bool:
    """Return whether a text file has a header, with any of the separators."""
    rows = (cells for lines in _splits(path).values() for _, cells in islice(lines, _HEADER_WITHIN))
    return any(is_header([text_of(cell) for cell in cells]) for cells in rows)


def _check_title(above: list[tuple[int, list[str]]], header: list[str], path: Path) -> None:
    """Refuse rows of data above the header, where sorting a sheet may have put them."""
    for number, texts in above:
        filled = [place for place, text in enumerate(texts) if text]
        is_label = any(text.endswith(":") for text in texts)
        if 1 < len(filled) <= len(header) and not is_label and any(map(has_image_suffix, texts)):
            raise DataError(f"{path}, row {number} names an image above the header. Move the header to the top.")


def _splits(path: Path) -> dict[str, _Lines]:
    text = read_text(path)
    return {delimiter: _split(text, delimiter) for delimiter in _DELIMITERS}


def _split(text: str, delimiter: str) -> _Lines:
    # The file is in memory already, and a long cell is judged where it is used.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    lines, start = text.split("\n"), 1
    for cells in reader:
        if _swallows(cells, lines[start - 1 : reader.line_num], delimiter):
            yield start, [_Unclosed()]
        else:
            yield start, [_FORMULA_GUARD.sub("", cell) for cell in cells]
        start = reader.line_num + 1


def _swallows(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """A caption may span lines inside quotes, but only if they are properly closed."""
    if len(lines) > 1 or any("\n" in cell for cell in cells):
        try:
            next(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True))
        except csv.Error:
            return True
    return False


class _Unclosed(str):
    """Stands for a cell whose opening quote has swallowed the rows after it."""


def _sheets(path: Path) -> dict[str, _Lines]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (BadZipFile, KeyError) as error:
        raise DataError(f"{path} is not an Excel workbook. Save it as .xlsx or as CSV.") from error
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the rows short.
    return {sheet.title: enumerate(sheet.iter_rows(values_only=True), 1) for sheet in book.worksheets}


def _below(header: list[str], lines: _Lines, path: Path) -> Iterator[tuple[int, list[str]]]:
    width = len(header)
    for number, cells in lines:
        texts = [text_of(cell) for cell in cells]
        if cells and isinstance(cells[0], _Unclosed):
            raise DataError(f"{path}, row {number}: a quote opens here and swallows the rows after it. Close it.")
        if any(texts[width:]):
            raise DataError(
                f"{path}, row {number} has more cells than the header has names. "
                "Put quotes around a caption that holds the separator, or name the column."
            )
        if any(texts) and texts[:width] != header:  # Joined files repeat their header.
            yield number, texts[:width]


def _check_separators(
    rows: list[tuple[int, list[str]]], header: list[str], is_header: IsHeader, delimiter: str, path: Path
) -> None:
    """Refuse the rows in which two cells have run together. A row may still stop where its empty cells begin."""
    most_are_whole = sum(len(texts) == len(header) for _, texts in rows) >= len(rows) / 2
    damaged = []
    for number, texts in rows:
        present, lacking = header[: len(texts)], header[len(texts) :]
        if not lacking:
            continue
        if not is_header(present):  # It has no caption, which is well only if it stops at the image's name.
            is_sound = has_image_suffix(texts[-1]) or (len(texts) == 1 and re.fullmatch(r"[\w/\\-]+", texts[0]))
        else:
            kinds = {plain_name(name).rstrip("0123456789") for name in (present[-1], *lacking)}
            is_sound = len(kinds) == 1 or not most_are_whole  # One kind, as in caption_1 to caption_5.
        if not is_sound:
            damaged.append(number)
    if damaged:
        others = f" The same holds for these rows: {some(damaged[1:], 10)}." if damaged[1:] else ""
        raise DataError(
            f"{path}, row {damaged[0]} lacks a separator: it has fewer cells than the header's {len(header)}. "
            f"Put {delimiter!r} between its cells, even before an empty one, or delete it.{others}"
        )
