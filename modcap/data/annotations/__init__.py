"""Annotation files of every kind, as records."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from modcap.data.annotations import standard
from modcap.data.annotations.columns import COLUMNS_ADVICE, has_image_and_caption
from modcap.data.annotations.exports import plain_rows
from modcap.data.annotations.folders import read_sidecars, shard_rows, split_of
from modcap.data.annotations.json_files import is_json_lines, json_rows, parse_json
from modcap.data.annotations.rows import Row
from modcap.data.annotations.table_records import records_from_rows
from modcap.data.annotations.tables import read_rows
from modcap.data.annotations.token_files import is_token_file, read_token_file
from modcap.data.records import Record
from modcap.errors import DataError

Columns = Mapping[str, str]

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def read_annotations(
    path: Path, images: Path | None = None, columns: Columns | None = None, with_images: bool = True
) -> list[Record]:
    """Read a file, or a folder of Hugging Face ``metadata`` files, sidecar files or Parquet shards.

    Args:
        images: Where the images' names start from; by default the file's folder.
        columns: For tables, the names of columns that are not recognised, by their role.
        with_images: Write embedded images into the cache, where the records point.
    """
    if path.is_dir():
        records = _read_folder(path, images or path, columns or {}, with_images)
    else:
        records = _read_file(path, images or path.parent, columns or {}, with_images)
    if not records:
        raise DataError(f"{path} lists no images.")
    return records


def _read_file(path: Path, images: Path, columns: Columns, with_images: bool) -> list[Record]:
    rows: Iterable[Row]
    is_header = partial(has_image_and_caption, named=columns)
    if path.suffix.lower() == ".json" and not is_json_lines(path):
        content = parse_json(path.read_bytes(), str(path))
        if reader := standard.json_reader(content, is_header):
            return list(reader(content, path, images))
        rows = json_rows(content, path, is_header)
    elif is_token_file(path, is_header, bool(columns)):
        return read_token_file(path, images)
    else:
        rows = read_rows(path, is_header, COLUMNS_ADVICE, with_images)
    return records_from_rows(plain_rows(rows, path, columns), path, images, columns)


def _read_folder(folder: Path, images: Path, columns: Columns, with_images: bool) -> list[Record]:
    if files := _find(folder, _METADATA):
        return _read_metadata(folder, files, images, columns, with_images)
    if records := read_sidecars(folder, images):
        return records
    if shards := _find(folder, ["[!.]*.parquet"]):
        rows = shard_rows(folder, shards, columns, with_images)
        return records_from_rows(plain_rows(rows, folder, columns), folder, images, columns)
    raise DataError(
        f"{folder} has no metadata.jsonl or metadata.csv, no Parquet files, and no .txt or .caption file named like "
        f"an image in {images}. Name the annotation file."
    )


def _find(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The matches in ``folder``, then those one folder down."""
    return [file for level in ("", "*/") for pattern in patterns for file in sorted(folder.glob(level + pattern))]


def _read_metadata(folder: Path, files: list[Path], images: Path, columns: Columns, with_images: bool) -> list[Record]:
    records = []
    for file in files:
        inside = file.parent.relative_to(folder)
        for record in _read_file(file, images / inside, columns, with_images):
            key = f"{inside}/{record.id}" if inside.name else record.id
            records.append(record._replace(id=key, split=record.split or split_of(inside.name)))
    return records
