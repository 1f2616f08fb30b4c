"""JSON and JSON Lines files as rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modcap.data.annotations.rows import IsHeader, Row
from modcap.data.names import has_image_suffix
from modcap.data.records import SPLITS, split_name
from modcap.errors import DataError, some
from modcap.utils.files import read_text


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
    """Whether it is named so, or is a ``.json`` whose second line starts a second object, as no JSON's can."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (".jsonl", ".ndjson")
    lines = filter(None, map(bytes.strip, path.read_bytes().splitlines()))
    return next(lines, b"").endswith(b"}") and next(lines, b"").startswith(b"{")


def json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield _object_row(parse_json(line, f"{path}, line {number}"), f"line {number}", path)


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
    """Several keys are read together only if each names a split."""
    if len(keys) > 1 and not all(split_name(key) in SPLITS for key in keys):
        raise DataError(f"{path}: the rows could be under any of {some(keys)}. Keep one, or name them for splits.")
    rows = []
    for key in keys:
        for number, entry in enumerate(content[key], 1):
            row = _object_row(entry, f'entry {number} of "{key}"', path)
            if split_name(key) in SPLITS and "split" not in entry:
                row.cells.append(("split", key))
            rows.append(row)
    return rows


def _named_row(key: str, value: Any, is_header: IsHeader) -> Row:
    """The key names the image, unless it only labels a whole row, as pandas writes one."""
    if not isinstance(value, dict):
        return Row(f'"{key}"', [("image", key), ("caption", value)])
    if is_header(list(value)) and not has_image_suffix(key):
        return Row(f'"{key}"', list(value.items()))
    return Row(f'"{key}"', [("image", key), *value.items()])


def _rows_of_columns(columns: dict[str, Any], path: Path) -> list[Row]:
    """Each column is a list or, as pandas writes it, an object by row label. Any other object is one row."""
    if not all(isinstance(column, list | dict) for column in columns.values()):
        return [_object_row(columns, "entry 1", path)]
    labelled = {
        name: dict(enumerate(cells, 1)) if isinstance(cells, list) else cells for name, cells in columns.items()
    }
    labels = next(iter(labelled.values())).keys()
    if any(cells.keys() != labels for cells in labelled.values()):
        raise DataError(f"{path}: its columns differ in length. Give each a value for every image.")
    return [Row(f"entry {label}", [(name, cells[label]) for name, cells in labelled.items()]) for label in labels]


def _object_row(entry: Any, place: str, path: Path) -> Row:
    if not isinstance(entry, dict):
        raise DataError(f'{path}, {place}: expected an object such as {{"image": ..., "caption": ...}}.')
    return Row(place, list(entry.items()))
