"""A table's rows as records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from modcap.data.annotations.columns import COLUMNS_ADVICE, captions_in, column_places, row_fields
from modcap.data.annotations.flags import FlaggedCaptions
from modcap.data.annotations.parquet import unpacked
from modcap.data.annotations.rows import EmbeddedImage, Row
from modcap.data.records import Record, folded, split_name
from modcap.errors import DataError, some
from modcap.utils.console import log

_WORDS_FOR_NOTHING = {"na", "n/a", "#n/a", "nan", "null", "none", "#name?", "#ref!", "#value!"}

_Key = tuple[str, Path | None, str]  # An image's name, its file if it was embedded, and its split.


def records_from_rows(rows: Iterable[Row], path: Path, images: Path, named: Mapping[str, str]) -> list[Record]:
    """One record for each image and split. An image may have one row or several."""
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
        raise DataError(f"{path}: no caption column among {some(list(seen), 8)}. {COLUMNS_ADVICE}")
    flagged.report()
    _warn_of_placeholders(captions.values(), path)

    namesakes = Counter(name for name, _ in {(name, file) for name, file, _ in captions})
    records = []
    for key, own in labels.items():
        name, file, split = key
        # Different embedded images may share a name. Their folders do not.
        unique_name = f"{file.parent.name}/{name}" if file and namesakes[name] > 1 else name
        records.append(
            Record(
                id=own["id"] or unique_name,
                image=file if file and key not in unwritten else images / name,
                captions=tuple(captions[key]),
                split=split or None,
                scene=folded(own["scene"]) or None,
                group=folded(own["group"]) or None,
            )
        )
    return records


def _embedded_image(row: Row, named: Mapping[str, str]) -> EmbeddedImage | None:
    """The bytes in a column that is named like an image's, even if another column has the file's name."""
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
