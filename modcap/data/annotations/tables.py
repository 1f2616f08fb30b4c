"""Reads a table as rows, whether it is CSV, TSV, Excel, JSON, JSON Lines or Parquet."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path, PureWindowsPath
from typing import Any
from zipfile import BadZipFile

from PIL import Image

from modcap.data.annotations.rows import EmbeddedImage, IsHeader, Row, plain_name, text_of
from modcap.data.names import has_image_suffix
from modcap.data.records import SPLITS, split_name
from modcap.errors import DataError, require, summarize
from modcap.utils.cache import cache_entry, making
from modcap.utils.files import atomic, read_text

_HEADER_WITHIN = 50
_DELIMITERS = ",\t;|"
# `modcap caption` and spreadsheets put this apostrophe before a cell that would be run as a formula.
_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+@-])")
_PARQUET_BATCH_ROWS = 64  # Few, as each may hold an image.

_Lines = Iterator[tuple[int, Sequence[Any]]]  # Each row's number and cells.


def read_rows(path: Path, is_header: IsHeader, advice: str, with_images: bool = False) -> Iterable[Row]:
    """Read the rows below the first one that ``is_header``. Empty rows are left out.

    Args:
        advice: What to tell the user if there is no such header.
        with_images: Keep the bytes of embedded images.
    """
    if is_json_lines(path):
        return _json_lines(path)
    match path.suffix.lower():
        case ".json":
            return json_rows(parse_json(path.read_bytes(), str(path)), path, is_header)
        case ".parquet":
            return parquet_rows(path, with_images)
        case ".xlsx" | ".xlsm":
            readings = _sheets(path)
        case ".csv" | ".tsv" | ".txt":
            readings = _lines_by_delimiter(path)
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
        widest = summarize([name[:30] for name in max(seen, key=len, default=[])], 8) or "nothing"
        raise DataError(f"{path}: no header row has an image and a caption column (found: {widest}). {advice}")
    is_workbook = path.suffix.lower().startswith(".xls")
    if len(headers) > 1 and is_workbook:
        raise DataError(f"{path}: the sheets {summarize(list(headers))} all hold captions. Put them on one sheet.")
    name, header = next(iter(headers.items()))
    while not header[-1]:
        header.pop()
    body = list(_rows_below(header, readings[name], path))
    if not is_workbook:
        _check_separators(body, header, is_header, name, path)
    return [Row(f"row {number}", list(zip_longest(header, texts, fillvalue=""))) for number, texts in body]


def has_header(path: Path, is_header: IsHeader) -> bool:
    """Return whether a text file has a header, with any of the separators."""
    rows = (cells for lines in _lines_by_delimiter(path).values() for _, cells in islice(lines, _HEADER_WITHIN))
    return any(is_header([text_of(cell) for cell in cells]) for cells in rows)


def parse_json(text: str | bytes, place: str) -> Any:
    """Parse a file, a line or a cell. A repeated key is refused, as only its last value would be kept."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entry = dict(pairs)
        if len(entry) < len(pairs) and (keys := [key for key, value in pairs if entry[key] != value]):
            raise DataError(f'{place} has the key "{keys[0]}" twice. Keep one, with a list for several captions.')
        return entry

    try:
        return json.loads(text, object_pairs_hook=as_object)
    except RecursionError as error:
        raise DataError(f"{place} is JSON that is nested too deeply to read.") from error
    except ValueError as error:
        raise DataError(f"{place} is not valid JSON: {error}.") from error


def is_json_lines(path: Path) -> bool:
    """Tell JSON Lines by its extension, or by a ``.json`` whose second line starts a second object."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (".jsonl", ".ndjson")
    lines = filter(None, map(bytes.strip, path.read_bytes().splitlines()))
    return next(lines, b"").endswith(b"}") and next(lines, b"").startswith(b"{")


def json_rows(content: Any, path: Path, is_header: IsHeader) -> list[Row]:
    """Read a list of objects, an object of such lists or of columns, or one from each image to its captions."""
    if isinstance(content, list):
        return [_object_row(entry, f"entry {number}", path) for number, entry in enumerate(content, 1)]
    if not isinstance(content, dict):
        raise DataError(f"{path}: expected Karpathy, COCO or NWPU JSON, or a list of objects.")
    if keys := _keys_of_rows(content, is_header):
        return _rows_under(keys, content, path)
    if is_header(list(content)):
        return _rows_of_columns(content, path)
    return [_named_row(key, value, is_header) for key, value in content.items()]


def parquet_rows(path: Path, with_images: bool) -> Iterator[Row]:
    """Yield rows as they are asked for, so that the file may be larger than memory."""
    require("parquet", f"reading {path}")
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as source:
        try:
            file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            classes = _class_names(file.schema_arrow.metadata or {})
            entries = (entry for batch in file.iter_batches(_PARQUET_BATCH_ROWS) for entry in batch.to_pylist())
            for number, entry in enumerate(entries, 1):
                for column in classes.keys() & entry.keys():
                    entry[column] = classes[column].get(entry[column])
                yield Row(f"row {number}", [(name, _cell(value, with_images)) for name, value in entry.items()])
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{path} is damaged, or is not Parquet: {error}") from error


def unpacked(image: EmbeddedImage, name: str) -> Path:
    """Give an embedded image's file in the cache, in a folder named for its bytes. Write it if it has content."""
    # The table must not choose the folder, or a name that a file system refuses.
    name = re.sub(r'[\x00-\x1f<>:"|?*]', "_", PureWindowsPath(name).name).strip(". ")[-60:] or image.digest
    file = cache_entry("embedded", image.digest) / name
    if image.content is None:
        return file
    if not file.suffix:
        with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(image.content)) as picture:
            file = file.with_suffix(f".{picture.format}".lower())
    if not file.exists():
        with making(file), atomic(file) as partial:
            partial.write_bytes(image.content)
    return file


def _check_title(above: list[tuple[int, list[str]]], header: list[str], path: Path) -> None:
    """Refuse rows of data above the header, where sorting a sheet may have put them."""
    for number, texts in above:
        filled = [text for text in texts if text]
        is_label = any(text.endswith(":") for text in texts)
        if 1 < len(filled) <= len(header) and not is_label and any(map(has_image_suffix, texts)):
            raise DataError(f"{path}, row {number} names an image above the header. Move the header to the top.")


def _lines_by_delimiter(path: Path) -> dict[str, _Lines]:
    text = read_text(path)
    return {delimiter: _csv_lines(text, delimiter) for delimiter in _DELIMITERS}


def _csv_lines(text: str, delimiter: str) -> _Lines:
    # The file is in memory already, and a long cell is judged where it is used.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    lines, start = text.split("\n"), 1
    for cells in reader:
        if _has_unclosed_quote(cells, lines[start - 1 : reader.line_num], delimiter):
            yield start, [_Unclosed()]
        else:
            yield start, [_FORMULA_GUARD.sub("", cell) for cell in cells]
        start = reader.line_num + 1


def _has_unclosed_quote(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """Tell whether an unclosed quote has swallowed later rows. A caption in closed quotes may span lines."""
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


def _rows_below(header: list[str], lines: _Lines, path: Path) -> Iterator[tuple[int, list[str]]]:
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
        others = f" The same holds for these rows: {summarize(damaged[1:], 10)}." if damaged[1:] else ""
        raise DataError(
            f"{path}, row {damaged[0]} lacks a separator: it has fewer cells than the header's {len(header)}. "
            f"Put {delimiter!r} between its cells, even before an empty one, or delete it.{others}"
        )


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield _object_row(parse_json(line, f"{path}, line {number}"), f"line {number}", path)


def _keys_of_rows(content: dict[str, Any], is_header: IsHeader) -> list[str]:
    """Return the keys whose values are lists of rows, as in ``{"version": 2, "data": [...]}``."""
    are_columns = all(isinstance(value, list | dict) for value in content.values())
    is_one_row = any(isinstance(value, str) and has_image_suffix(value) for value in content.values())
    if is_header(list(content)) and (are_columns or is_one_row):
        return []
    lists = {key: value for key, value in content.items() if isinstance(value, list) and not has_image_suffix(key)}
    headers = {key: [list(row) for row in rows if isinstance(row, dict)] for key, rows in lists.items()}
    with_captions = [key for key, own in headers.items() if any(map(is_header, own))]
    return with_captions or [key for key, own in headers.items() if own]


def _rows_under(keys: list[str], content: dict[str, Any], path: Path) -> list[Row]:
    """Read the rows under ``keys``. Several keys are read together only if each names a split."""
    if len(keys) > 1 and not all(split_name(key) in SPLITS for key in keys):
        raise DataError(f"{path}: the rows could be under any of {summarize(keys)}. Keep one, or name them for splits.")
    rows = []
    for key in keys:
        for number, entry in enumerate(content[key], 1):
            row = _object_row(entry, f'entry {number} of "{key}"', path)
            if split_name(key) in SPLITS and "split" not in entry:
                row.cells.append(("split", key))
            rows.append(row)
    return rows


def _named_row(key: str, value: Any, is_header: IsHeader) -> Row:
    """Make a row whose image is ``key``, unless that only labels a whole row, as pandas writes one."""
    if not isinstance(value, dict):
        return Row(f'"{key}"', [("image", key), ("caption", value)])
    if is_header(list(value)) and not has_image_suffix(key):
        return Row(f'"{key}"', list(value.items()))
    return Row(f'"{key}"', [("image", key), *value.items()])


def _rows_of_columns(columns: dict[str, Any], path: Path) -> list[Row]:
    """Read columns that are lists or, as pandas writes them, objects by row label. Any other object is one row."""
    if not all(isinstance(column, list | dict) for column in columns.values()):
        return [_object_row(columns, "entry 1", path)]
    labelled = {name: dict(enumerate(own, 1)) if isinstance(own, list) else own for name, own in columns.items()}
    labels = next(iter(labelled.values())).keys()
    if any(cells.keys() != labels for cells in labelled.values()):
        raise DataError(f"{path}: its columns differ in length. Give each a value for every image.")
    return [Row(f"entry {label}", [(name, cells[label]) for name, cells in labelled.items()]) for label in labels]


def _object_row(entry: Any, place: str, path: Path) -> Row:
    if not isinstance(entry, dict):
        raise DataError(f'{path}, {place}: expected an object such as {{"image": ..., "caption": ...}}.')
    return Row(place, list(entry.items()))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Read each column's class names from the metadata, since ``datasets`` stores a class as a number."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _cell(value: Any, with_images: bool) -> Any:
    match value:
        case {"bytes": bytes() as content} | (bytes() as content):
            digest = hashlib.sha256(content).hexdigest()[:16]
            name = value.get("path") if isinstance(value, dict) else None
            return EmbeddedImage(name or digest, digest, content if with_images else None)
        case {"bytes": None, "path": name}:
            return name
        case list():
            return [_cell(item, with_images) for item in value]
    return value
