"""A table of predictions, which may hold their references too."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from modcap.data.annotations.columns import (
    TEXT_NAMES,
    TRUTH_NAMES,
    captions_in,
    column_places,
    plain_name,
    row_fields,
)
from modcap.data.annotations.rows import Row
from modcap.data.annotations.table_records import records_from_rows
from modcap.data.annotations.tables import read_rows
from modcap.data.records import Record
from modcap.errors import DataError, some, suggest
from modcap.utils.arguments import check_keys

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


def _matching(pattern: str, header: Sequence[str]) -> list[str]:
    return [name for name in header if re.fullmatch(rf"(?:{pattern})\d*", plain_name(name))]


class PredictionTable:
    """A file of predictions: COCO's results form, what ``modcap caption`` writes, or any table.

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
        """The columns that could hold the predictions."""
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
                f"{self.path}: the predictions could be in any of {some(candidates)}. "
                f'Choose with --prediction-columns "caption={candidates[-1]}".'
            )
        if not candidates and (name := self.named_prediction):
            raise DataError(f'{self.path} has no column "{name}". {suggest(name, self.header)}')
        if not candidates:
            raise DataError(f"{self.path}: no column of predictions among {some(self.header, 8)}. {_ADVICE}")
        return candidates[0]

    def reference_columns(self) -> list[str]:
        """The columns that could hold references; none if it is a table of predictions alone."""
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
        """One for each row or, where an image has a row for each of its references, one for each image."""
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
                f"{self.path}: the references could be in any of {some(columns)}. "
                f'Choose with --columns "caption={columns[0]}".'
            )
        predicted = plain_name(self.column)
        rows = (Row(place, [c for c in cells if plain_name(c[0]) != predicted]) for place, cells in self.rows)
        named = self.named | {"caption": ",".join(map(plain_name, columns))}
        return records_from_rows(rows, self.path, Path(), named)
