"""Defines rows of named cells, the one form that every table takes, and recognises their columns by name."""

import ast
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from modcap.data.records import folded
from modcap.errors import DataError, suggest, summarize
from modcap.utils.arguments import check_keys
from modcap.utils.console import log

IsHeader = Callable[[Sequence[str]], bool]
COLUMNS_ADVICE = 'Name them "image" and "caption", or pass --columns image=NAME caption=NAME.'

# Patterns are matched against names less their case, spaces and punctuation.
TEXT_NAMES = "captions?|sentences?|texts?|descriptions?"
TRUTH_NAMES = (
    f"(?:refs?|references?|gts?|groundtruths?|truths?|gold)(?:{TEXT_NAMES})?"
    f"|(?:true|target|actual|human|original)(?:{TEXT_NAMES})|(?:{TEXT_NAMES})(?:gt|ref)"
)
# For each role, names in order of preference.
_NAMES = {
    "image": (
        *("filename", "imagepath", "imagename", "imagefile", "imagefilename", "image", "img", "imgpath", "imgname"),
        *("filepath", "file", "path", "photo", "picture", "tile", "imagebytes", "imageid", "imgid", "id"),
    ),
    "caption": (
        *("captions?", "sentences?", "texts?", "descriptions?", "raw", TRUTH_NAMES),
        *("alttexts?", "comment", "alt", "targets?", "predictions?"),
    ),
    "id": ("imageid", "imgid", "cocoid"),
    "split": ("split", "subset", "set"),
    "scene": ("scene", "class", "label", "category"),
    "group": (),
}
_WRITTEN_LIST = re.compile(r"\[\s*['\"].*['\"]\s*\]|\[\]", re.DOTALL)
_FLAGS = {"is_rejected": "rejected", "is_precanned": "canned"}


class Row(NamedTuple):
    """A table's row. ``place`` is for messages, such as ``row 14``. A name may occur twice in ``cells``."""

    place: str
    cells: list[tuple[str, Any]]

    @property
    def header(self) -> list[str]:
        return [name for name, _ in self.cells]


@dataclass(frozen=True)
class EmbeddedImage:
    """A cell that holds an image file. ``content`` is ``None`` where only the captions are wanted."""

    name: str
    digest: str
    content: bytes | None


def text_of(cell: Any) -> str:
    """Read a cell as the user sees it: a spreadsheet keeps the name 17 as 17.0, and pandas an empty cell as NaN."""
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.name if isinstance(cell, EmbeddedImage) else str(cell).strip()


@cache
def plain_name(name: str) -> str:
    """Strip a column's name of its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", folded(name))


def column_places(header: Sequence[str], named: Mapping[str, str]) -> dict[str, list[int]]:
    """Find the places in ``header`` of each role's columns. ``named`` replaces a role's usual names."""
    return _column_places(tuple(header), tuple(named.items()))


@cache
def _column_places(header: tuple[str, ...], named: tuple[tuple[str, str], ...]) -> dict[str, list[int]]:
    given, names = dict(named), list(map(plain_name, header))
    check_keys(given, _NAMES, "columns")
    found: dict[str, list[int]] = {role: [] for role in _NAMES}
    for role, patterns in _NAMES.items():
        if role in given:
            patterns = ("|".join(re.escape(plain_name(name)) for name in given[role].split(",")),)
        number = r"\d*" if role == "caption" else ""
        for pattern in patterns:
            if places := [place for place, name in enumerate(names) if re.fullmatch(f"(?:{pattern}){number}", name)]:
                found[role] = places
                break
    return found


def has_image_and_caption(header: Sequence[str], named: Mapping[str, str]) -> bool:
    places = column_places(header, named)
    return bool(places["image"] and places["caption"])


def name_of(cell: Any) -> str:
    """Read a cell as an image's name, an id or a label. pandas may write 17 as 17.0."""
    text = text_of(cell)
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def row_fields(row: Row, path: Path, named: Mapping[str, str], advice: str = COLUMNS_ADVICE) -> dict[str, str]:
    """Give the row's value for each role but ``caption``; empty where it has none."""
    columns = column_places(row.header, named)
    if not columns["image"]:
        raise DataError(f"{path}, {row.place}: no image column among {summarize(row.header, 8)}. {advice}")
    fields = {}
    for role, places in columns.items():
        if role == "caption":
            continue
        if role in named and not places:
            raise DataError(f'{path} has no column "{named[role]}". {suggest(named[role], row.header)}')
        cells = [_only_item(row.cells[place][1]) for place in places]
        if role == "image" and any(isinstance(cell, dict | list) for cell in cells):
            raise DataError(f"{path}, {row.place}: expected the name of one image, and found a list or an object.")
        if len(values := set(map(name_of, cells))) > 1:
            raise DataError(f'{path}, {row.place}: the columns named "{row.header[places[0]]}" disagree. Keep one.')
        fields[role] = min(values, default="")
    return fields


def _only_item(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def captions_in(cell: Any, path: Path, row: Row) -> list[str]:
    """List a cell's captions: none, one, or those of a list."""
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell):
        try:  # A list, as pandas writes one into a cell; numpy leaves out its commas.
            cell = ast.literal_eval(re.sub(r"(?<!\\)(['\"])\s+(['\"])", r"\1, \2", cell))
        except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
            raise DataError(f"{path}, {row.place}: the caption begins like a list, but is none.") from error
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, dict | list | EmbeddedImage) for item in items):
        raise DataError(f"{path}, {row.place}: expected a caption as text, or a list of them.")
    return list(filter(None, map(text_of, items)))


class FlaggedCaptions:
    """Tells which captions of one file are marked as rejected or canned, and counts them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = Counter[str]()

    def leave_out(self, entry: Mapping[str, Any]) -> bool:
        """Tell whether the caption in ``entry`` is marked, and count it if so. A table has the mark as text."""
        for key, kind in _FLAGS.items():
            if key in entry and text_of(entry[key]).lower() in ("true", "1", "1.0", "yes"):
                self.counts[kind] += 1
                return True
        return False

    def report(self) -> None:
        if self.counts:
            kinds = ", ".join(f"{count} {kind}" for kind, count in self.counts.items())
            log(f"{self.path}: left out the captions that it marks as unfit ({self.counts.total()}): {kinds}.")
