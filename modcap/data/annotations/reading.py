"""Reads an annotation file or folder of any kind as records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from modcap.data.annotations.classes import read_class_folders
from modcap.data.annotations.descriptions import read_descriptions
from modcap.data.annotations.exports import plain_rows
from modcap.data.annotations.folders import read_sidecars, shard_rows, split_of
from modcap.data.annotations.labelled_polygons import is_polygon_file, read_labelled_polygons
from modcap.data.annotations.rows import (
    COLUMNS_ADVICE,
    EmbeddedImage,
    FlaggedCaptions,
    Row,
    captions_in,
    column_places,
    has_image_and_caption,
    row_fields,
)
from modcap.data.annotations.standard import is_token_file, json_reader, read_token_file
from modcap.data.annotations.tables import is_json_lines, json_rows, parse_json, read_rows, unpacked
from modcap.data.records import Record, folded, split_name
from modcap.errors import DataError, MissingExtraError, summarize
from modcap.utils.console import log

Columns = Mapping[str, str]

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_WORDS_FOR_NOTHING = {"na", "n/a", "#n/a", "nan", "null", "none", "#name?", "#ref!", "#value!"}

_Key = tuple[str, Path | None, str]  # An image's name, its file if it was embedded, and its split.


def read_annotations(
    path: Path, images: Path | None = None, columns: Columns | None = None, with_images: bool = True
) -> list[Record]:
    """Read a file, or a folder of Hugging Face ``metadata`` files, sidecars, Parquet shards, photographs or classes.

    Args:
        images: Where the images' names start from; by default the file's folder. For polygons, their scene.
        columns: For tables, the names of columns that are not recognised, by their role.
        with_images: Write embedded images into the cache, where the records point.
    """
    if is_polygon_file(path):
        records = read_labelled_polygons(path, images, columns or {})
    elif path.is_dir():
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
        if reader := json_reader(content, is_header):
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
    if records := _read_bare_images(images):
        return records
    raise DataError(
        f"{folder} has no metadata.jsonl or metadata.csv, no Parquet files, and no .txt or .caption file named like "
        f"an image in {images}; no image has a description; and there are no class folders. "
        "Name the annotation file."
    )


def _read_bare_images(folder: Path) -> list[Record]:
    """Read the images' own descriptions, or else their class folders.

    One description that they all share is what a program signed them with, and the folders go before it.
    """
    try:
        described = read_descriptions(folder)
    except MissingExtraError:  # Class folders need no ExifTool.
        if classes := read_class_folders(folder):
            return classes
        raise
    if len({caption for record in described for caption in record.captions}) > 1:
        return described
    return read_class_folders(folder) or described


def _find(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """List the matches in ``folder``, then those one folder down."""
    return [file for level in ("", "*/") for pattern in patterns for file in sorted(folder.glob(level + pattern))]


def _read_metadata(folder: Path, files: list[Path], images: Path, columns: Columns, with_images: bool) -> list[Record]:
    records = []
    for file in files:
        inside = file.parent.relative_to(folder)
        for record in _read_file(file, images / inside, columns, with_images):
            key = f"{inside}/{record.id}" if inside.name else record.id
            records.append(record._replace(id=key, split=record.split or split_of(inside.name)))
    return records


def records_from_rows(rows: Iterable[Row], path: Path, images: Path, named: Mapping[str, str]) -> list[Record]:
    """Make one record for each image and split. An image may have one row or several."""
    captions: dict[_Key, list[str]] = defaultdict(list)
    labels: dict[_Key, dict[str, str]] = defaultdict(dict)
    seen: dict[str, None] = {}  # The names of all columns, in order.
    flagged = FlaggedCaptions(path)
    unwritten: set[_Key] = set()  # Embedded images whose bytes were not asked for.
    for row in rows:
        seen |= dict.fromkeys(row.header)
        fields, places = row_fields(row, path, named), column_places(row.header, named)["caption"]
        texts = [text for place in places for text in captions_in(row.cells[place][1], path, row)]
        name, embedded = fields["image"].replace("\\", "/"), _embedded_image(row, named)
        if not name and texts:
            raise DataError(f"{path}, {row.place} names no image. Repeat the image's name on each of its rows.")
        if not name:
            continue
        key = name, unpacked(embedded, name) if embedded else None, split_name(fields["split"])
        if texts and flagged.leave_out(dict(row.cells)):
            texts = []
        captions[key] += texts
        if embedded and embedded.content is None:
            unwritten.add(key)
        _add_labels(labels[key], fields, f"{path}, {row.place}: {name}")
        if "group" in named and texts and not labels[key]["group"]:
            raise DataError(f'{path}, {row.place}: {name} has no "{named["group"]}" to be grouped by.')
    if seen and not column_places(list(seen), named)["caption"]:
        raise DataError(f"{path}: no caption column among {summarize(list(seen), 8)}. {COLUMNS_ADVICE}")
    flagged.report()
    _warn_of_placeholders(captions.values(), path)

    namesakes = Counter(name for name, _ in {(name, file) for name, file, _ in captions})
    records = []
    for key, own in labels.items():
        name, file, split = key
        # Different embedded images may share a name. Their folders do not.
        unique_name = f"{file.parent.name}/{name}" if file and namesakes[name] > 1 else name
        image = file if file and key not in unwritten else images / name
        scene, group = folded(own["scene"]) or None, folded(own["group"]) or None
        records.append(Record(own["id"] or unique_name, image, tuple(captions[key]), split or None, scene, group=group))
    return records


def _embedded_image(row: Row, named: Mapping[str, str]) -> EmbeddedImage | None:
    """Find the bytes in a column that is named like an image's, even if another column has the file's name."""
    cells = [(name, cell) for name, cell in row.cells if isinstance(cell, EmbeddedImage)]
    if not cells:
        return None
    places = column_places([name for name, _ in cells], named)["image"]
    return cells[places[0]][1] if places else None


def _add_labels(known: dict[str, str], fields: Mapping[str, str], place: str) -> None:
    for role in ("id", "scene", "group"):
        earlier = known.get(role)
        if earlier and fields[role] and folded(earlier) != folded(fields[role]):
            raise DataError(f'{place} has the {role} "{fields[role]}", and earlier "{earlier}".')
        known[role] = earlier or fields[role]


def _warn_of_placeholders(captions: Iterable[list[str]], path: Path) -> None:
    if found := [text for texts in captions for text in texts if text.lower() in _WORDS_FOR_NOTHING]:
        log(f'warning: {path}: "{found[0]}" is read as a caption ({len(found)} such). Empty a cell that holds none.')
