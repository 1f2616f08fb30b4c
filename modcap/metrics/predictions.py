"""Reads predictions, and pairs each with its image's references and file."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modcap.data.annotations.reading import records_from_rows
from modcap.data.annotations.rows import (
    TEXT_NAMES,
    TRUTH_NAMES,
    Row,
    captions_in,
    column_places,
    plain_name,
    row_fields,
)
from modcap.data.annotations.tables import read_rows
from modcap.data.images.rendering import Rendering
from modcap.data.names import NameIndex, find_files, name_in, name_parts
from modcap.data.records import Record, folded
from modcap.errors import DataError, suggest, summarize
from modcap.utils.arguments import check_keys
from modcap.utils.console import log
from modcap.utils.files import write_json

Prediction = tuple[str, str]  # An image's id or name, and a caption.

_ADVICE = 'Name them "image" and "prediction", or pass --prediction-columns image=NAME caption=NAME.'
# Names of a system's output. These win over "caption", which beside them is the truth.
_PREDICTED = (
    f"(?:preds?|predicted|generated|generations?|gen(?={TEXT_NAMES})|hyps?|hypothes[ei]s|candidates?)(?:{TEXT_NAMES})?"
    f"|.*predictions?(?:{TEXT_NAMES})?|(?:{TEXT_NAMES})(?:pred|predicted|generated)|modeloutputs?|modelcaptions?"
)
# Names that a system's output and the truth both get.
_EITHER = f"{TEXT_NAMES}|.+captions?|outputs?|responses?|answers?"
_LAST_RESORT = "raw|comment|alt|alttexts?"


class Images(NamedTuple):
    """Tells a metric each prediction's image file, how to render the files, and on which device to embed them."""

    files: Sequence[Path]
    rendering: Rendering = Rendering()
    device: str | None = None
    precision: str = "fp32"


class PredictionTable:
    """Reads a file of predictions: COCO's results form, what ``modcap caption`` writes, or any table.

    Args:
        named: The names of the predictions' columns by role, where they are not recognised.
        reference_columns: The same for the references, if they are to come from this table too.
    """

    def __init__(self, path: Path, named: Mapping[str, str], reference_columns: Mapping[str, str]) -> None:
        check_keys(named, ("image", "caption", "id"), "prediction columns")
        self.path = path
        self.named_prediction, self.named_references = named.get("caption"), reference_columns.get("caption")
        self.named = {role: name for role, name in {**reference_columns, **named}.items() if role != "caption"}
        self.rows = list(read_rows(path, self._is_header, _ADVICE))
        if not self.rows:
            raise DataError(f"{path} holds no predictions.")
        # JSON may leave out a key. Such a row must not fall back on another column, which could be the truth.
        spellings = {plain_name(name): name for row in self.rows for name in row.header}
        self.header = list(spellings.values())
        self.column = self._prediction_column()

    def _is_header(self, header: Sequence[str]) -> bool:
        return bool(column_places(header, self.named)["image"] and self._candidates(header))

    def _candidates(self, header: Sequence[str]) -> list[str]:
        """List the columns that could hold the predictions."""
        if self.named_prediction:
            return [name for name in header if plain_name(name) == plain_name(self.named_prediction)]
        truth = self._named_references(header) if self.named_references else _matching(TRUTH_NAMES, header)
        others = [name for name in header if name not in truth]
        return _matching(_PREDICTED, others) or _matching(_EITHER, others) or _matching(_LAST_RESORT, others)

    def _named_references(self, header: Sequence[str]) -> list[str]:
        return [header[n] for n in column_places(header, {"caption": str(self.named_references)})["caption"]]

    def _prediction_column(self) -> str:
        candidates = self._candidates(self.header)
        if len(candidates) > 1:
            raise DataError(
                f"{self.path}: the predictions could be in any of {summarize(candidates)}. "
                f'Choose with --prediction-columns "caption={candidates[-1]}".'
            )
        if not candidates and (name := self.named_prediction):
            raise DataError(f'{self.path} has no column "{name}". {suggest(name, self.header)}')
        if not candidates:
            raise DataError(f"{self.path}: no column of predictions among {summarize(self.header, 8)}. {_ADVICE}")
        return candidates[0]

    def reference_columns(self) -> list[str]:
        """List the columns that could hold references; none if it is a table of predictions alone."""
        others = [name for name in self.header if name != self.column]
        if self.named_references:
            return self._named_references(others)
        truth = _matching(TRUTH_NAMES, others)
        if not self.named_prediction and not _matching(_PREDICTED, [self.column]):
            return truth
        others = [name for name in others if name not in truth + _matching(_PREDICTED, others)]
        if truth:
            return truth + _matching(TEXT_NAMES, others)
        return [others[place] for place in column_places(others, {})["caption"]]

    def predictions(self) -> list[Prediction]:
        """Give a prediction for each row or, where an image has a row for each reference, for each image."""
        by_image: dict[str, list[str]] = defaultdict(list)
        wanted = {name for row in self.rows for name in row.header if plain_name(name) == plain_name(self.column)}
        for row in self.rows:
            fields = row_fields(row, self.path, self.named, _ADVICE)
            texts = [text for name, cell in row.cells if name in wanted for text in captions_in(cell, self.path, row)]
            if key := fields["id"] or fields["image"].replace("\\", "/"):
                by_image[key] += texts or [""]
            elif texts:
                raise DataError(f"{self.path}, {row.place} names no image. Repeat its name on each of its rows.")
        if self.reference_columns():
            by_image = {key: list(dict.fromkeys(filter(None, texts))) or [""] for key, texts in by_image.items()}
        return [(key, text) for key, texts in by_image.items() for text in texts]

    def references(self) -> list[Record]:
        columns = self.reference_columns()
        kinds = {plain_name(name).rstrip("0123456789") for name in columns}
        if len(kinds) > 1 and not self.named_references:
            raise DataError(
                f"{self.path}: the references could be in any of {summarize(columns)}. "
                f'Choose with --columns "caption={columns[0]}".'
            )
        predicted = plain_name(self.column)
        rows = (Row(place, [c for c in cells if plain_name(c[0]) != predicted]) for place, cells in self.rows)
        named = self.named | {"caption": ",".join(map(plain_name, columns))}
        return records_from_rows(rows, self.path, Path(), named)


def write_predictions(path: Path, records: Sequence[Record], captions: Sequence[str]) -> None:
    """Write COCO's results form."""
    write_json(path, [{"image_id": r.id, "caption": text} for r, text in zip(records, captions, strict=True)])


def read_predictions(path: Path, columns: Mapping[str, str] | None = None) -> list[Prediction]:
    """Read COCO's results form, what ``modcap caption`` writes, or any table of images and captions."""
    return PredictionTable(path, columns or {}, {}).predictions()


def covered_split(predictions: Sequence[Prediction], records: list[Record]) -> list[Record]:
    """Give the records of the one split that the predictions are for, or all if they reach into several.

    Training images flatter a score, so where the predictions cover those too, only the last held-out split counts.
    """
    predicted = {ids[0] for ids in match_ids((key for key, _ in predictions), records).values() if len(ids) == 1}
    splits = {record.split for record in records if str(record.id) in predicted}
    if "train" in splits and (held_out := [split for split in ("test", "val") if split in splits]):
        log(f"The predictions cover training images too, so only {held_out[0]} is scored. --split names another.")
        splits = {held_out[0]}
    return [record for record in records if len(splits) != 1 or record.split in splits]


def without_predictions_for(
    others: Sequence[Record], predictions: Sequence[Prediction], scored: Sequence[Record]
) -> list[Prediction]:
    """Drop the predictions for the ``others`` among the references, which are not scored."""
    keys = [key for key, _ in predictions]
    if not others or (len(keys) == len(scored) and all(match_ids(keys, scored).values())):
        return list(predictions)
    unwanted = {str(record.id) for record in others} - {str(record.id) for record in scored}
    meant = match_ids(keys, [*scored, *others])
    return [(key, text) for key, text in predictions if len(meant[key]) != 1 or meant[key][0] not in unwanted]


def align(predictions: Sequence[Prediction], records: Sequence[Record], path: Path) -> list[str]:
    """Put the captions in the order of ``records``. Any other set of images is refused, as it would not compare."""
    meant = match_ids((key for key, _ in predictions), records)
    pairs = [(meant[key][0], caption) for key, caption in predictions if len(meant[key]) == 1]
    counts, wanted = Counter(key for key, _ in pairs), Counter(str(record.id) for record in records)
    unknown = [key for key, ids in meant.items() if not ids]
    ambiguous = [f"{key} ({summarize(ids, 3, ' or ')})" for key, ids in meant.items() if len(ids) > 1]
    problems = {
        "no prediction for": [key for key in wanted if key not in counts],
        "not among the references": unknown,
        "rounded by a spreadsheet, so save them as text": [k for k in unknown if re.fullmatch(r"[\d.,]+[Ee]\+\d+", k)],
        "could mean several images": ambiguous,
        "predicted more than once": [key for key, count in counts.items() if count > 1],
        "among the references more than once": [key for key, count in wanted.items() if count > 1],
    }
    if lines := [f"- {problem}: {summarize(keys)}" for problem, keys in problems.items() if keys]:
        cure = "Give one prediction for each image, under its id or file name, or choose the images with --split."
        file_names = {record.image.name for record in records}
        if any(file_names.intersection(name_parts(key)[-1:]) for key in unknown):
            cure += " A name in another folder is another image. If the images were moved, pass --images."
        raise DataError("\n".join([f"{path} does not match the references' image ids:", *lines, cure]))
    captions = dict(pairs)
    return [captions[str(record.id)] for record in records]


def match_ids(keys: Iterable[str], records: Sequence[Record]) -> dict[str, Sequence[str]]:
    """Give each key the ids of the records that it could mean: one if all is well.

    A number may be one image's id and another's file name, so the first rule that fits every key reads them all.
    """
    keys = list(keys)
    if {str(record.id) for record in records}.issuperset(keys):  # The first rule needs no index, which is large.
        return {key: [key] for key in keys}
    index = _IdIndex(records)
    for rule in (index.names.find, index.by_number):
        meant = {key: rule(key) for key in keys}
        if all(len(ids) == 1 for ids in meant.values()):
            return meant
    return {key: index.by_any_rule(key) for key in keys}


def image_name(record: Record) -> str:
    """Return the fullest name of a record's image. In a run's ``references.json``, only the id has its folders."""
    own, in_id = name_parts(str(record.image)), name_parts(str(record.id))
    if len(own) == 1 and len(in_id) > 1 and folded(in_id[-1]) in (folded(own[0]), folded(record.image.stem)):
        return "/".join([*in_id[:-1], *own])
    return record.image.as_posix()


def with_paths_in(folder: Path, records: Sequence[Record], start: Path) -> list[Record]:
    """Rename each record's image to its path in ``folder``, where it has just one file there and shares it with none.

    Args:
        start: The folder that the records' names start from.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is no folder. Name the folder that holds the images.")
    names = [_path_in_folder(folder, image_name(record), start) for record in records]
    files = {name: found[0] for name, found in find_files(names, folder, loose=True).items() if len(found) == 1}
    claims = Counter(files.values())
    paths = {name: name_in(folder, file) for name, file in files.items() if claims[file] == 1}
    return [record._replace(image=paths.get(name, record.image)) for record, name in zip(records, names, strict=True)]


def image_files(predicted: Sequence[str], records: Sequence[Record], folder: Path) -> list[Path]:
    """Find each record's file in ``folder``. ``predicted`` has the predictions' names, which may have more folders."""
    names = []
    for key, record in zip(predicted, records, strict=True):
        own = image_name(record)
        says_more = key != str(record.id) and len(name_parts(key)) > len(name_parts(own))
        names.append(key if says_more else own)
    meant = find_files(names, folder, loose=True)
    claims = Counter(found[0] for found in meant.values() if len(found) == 1)
    problems = {
        "no image for": [name for name, found in meant.items() if not found],
        "could mean several images": [
            f"{name} ({summarize([name_in(folder, file).as_posix() for file in found], 3, ' or ')})"
            for name, found in meant.items()
            if len(found) > 1
        ],
        "share one image": [name for name, found in meant.items() if len(found) == 1 and claims[found[0]] > 1],
    }
    if lines := [f"- {problem}: {summarize(found)}" for problem, found in problems.items() if found]:
        raise DataError("\n".join([f"{folder} does not match:", *lines, "Name each image by its path in that folder."]))
    return [meant[name][0] for name in names]


def _matching(pattern: str, header: Sequence[str]) -> list[str]:
    return [name for name in header if re.fullmatch(rf"(?:{pattern})\d*", plain_name(name))]


class _IdIndex:
    """Finds the records' ids, under each spelling that a prediction may use."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.ids = {str(record.id) for record in records}
        self.names = NameIndex(dict.fromkeys((image_name(record), str(record.id)) for record in records))
        self.numbers: dict[str | None, list[str]] = defaultdict(list)
        for key in sorted(self.ids):
            if number := _number(key):
                self.numbers[number].append(key)
        self.has_numeric_ids = any(isinstance(record.id, int) for record in records)

    def by_number(self, key: str) -> Sequence[str]:
        return self.numbers.get(_number(key), ())

    def by_any_rule(self, key: str) -> Sequence[str]:
        if key in self.ids:
            return [key]
        if self.has_numeric_ids and _number(key):
            return self.by_number(key)
        return self.names.find(key) or self.by_number(key) or self.names.find(_number(key) or key, loose=True)


def _number(key: str) -> str | None:
    """Give ``"7"`` for ``"7"``, ``"007"`` and ``"7.0"``, and ``None`` for what is no whole number."""
    match = re.fullmatch(r"(\d+)(?:\.0+)?", key)
    return (match[1].lstrip("0") or "0") if match else None


def _path_in_folder(folder: Path, name: str, start: Path) -> str:
    """Give a name that leads from ``start`` into ``folder`` as its path there, so that no namesake is taken for it."""
    if os.path.isfile(folder / name) or not os.path.isfile(start / name):  # noqa: PTH113 - Path.is_file can raise.
        return name
    file, inside = (start / name).parent.resolve() / Path(name).name, folder.resolve()
    return file.relative_to(inside).as_posix() if file.is_relative_to(inside) else name
