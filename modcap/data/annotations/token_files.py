"""Token files, such as Flickr8k's: each line has an image's name and then one caption."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from modcap.data.annotations.rows import IsHeader
from modcap.data.annotations.tables import has_header
from modcap.data.images import SUFFIXES
from modcap.data.records import Record
from modcap.errors import DataError
from modcap.utils.files import read_text

_EXTENSION = f"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_NUMBER = r"(?:#[A-Za-z]+)?#\d+"  # Such as #0, or #enc#0 with the caption's language.
_CAPTION = r"\s+([^\s,;|][^\t]*)"  # After one of these separators, the line would be a table's.

_NUMBERED_FILE = re.compile(rf'"?([^\t]+?\.[\w.]+){_NUMBER}"?\s+([^\t]*)')  # a.jpg#0 A boat
_FILE = re.compile(rf'"?([^\t]+?{_EXTENSION})"?{_CAPTION}')  # a.jpg A boat
_NUMBERED_NAME = re.compile(rf'"?([^\s#,;|]+|[^\t#]+(?=\S*\t)){_NUMBER}"?{_CAPTION}')  # a#0 A boat
_BARE_NAME = re.compile(rf"((?=\S*\d)[\w/-]+){_CAPTION}")  # a1 A boat. The digit tells a name from a word.
_CLEAR_FORMS = (_NUMBERED_FILE, _FILE, _NUMBERED_NAME)


def is_token_file(path: Path, is_header: IsHeader, has_named_columns: bool) -> bool:
    """Judge by the first ten lines. Only ``a.jpg#0`` marks a token file for certain: other lines may be a table's."""
    if path.suffix.lower() not in (".txt", ".token", ".tsv"):
        return False
    lines = [line.strip() for line in read_text(path).split("\n", 10)[:10] if line.strip()]
    if any(map(_NUMBERED_FILE.match, lines)):
        return True
    forms = _forms(lines)
    if has_named_columns or not any(_parse(line, forms) for line in lines):
        return False
    has_unknown_header = "\t" in lines[0] and not _parse(lines[0], forms)
    return not has_unknown_header and not has_header(path, is_header)


def read_token_file(path: Path, images: Path) -> list[Record]:
    lines = [line.strip() for line in read_text(path).split("\n")]
    forms = _forms(list(filter(None, lines))[:10])
    captions = defaultdict(list)
    for number, line in enumerate(lines, 1):
        if match := _parse(line, forms):
            captions[match[1]].append(_unquoted(match[2], line))
        elif line and (captions or not _is_title(line)):
            raise DataError(f'{path}, line {number}: expected "image.jpg#0" or "image.jpg", a tab and the caption.')
    return [Record(name, images / name, tuple(own)) for name, own in captions.items()]


def _forms(first_lines: Sequence[str]) -> Sequence[re.Pattern[str]]:
    """A bare name looks like a title or a wrapped caption, so it counts only where the lines all begin with one."""
    if all(map(_BARE_NAME.fullmatch, first_lines)):
        return (_BARE_NAME, *_CLEAR_FORMS)
    return _CLEAR_FORMS


def _parse(line: str, forms: Sequence[re.Pattern[str]]) -> re.Match[str] | None:
    """Split a line into its name and its caption, by the form that ends the name soonest."""
    matches = [match for form in forms if (match := form.fullmatch(line))]
    return min(matches, key=lambda match: match.end(1), default=None)


def _unquoted(caption: str, line: str) -> str:
    """Take off the quotes that a spreadsheet added. It shows itself by a quoted name, or by doubled quotes."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', caption)
    if quoted and (line.startswith('"') or '""' in quoted[1]):
        return quoted[1].replace('""', '"')
    return caption


def _is_title(line: str) -> bool:
    """A line above the first caption is a title, unless it names an image."""
    return not re.search(rf"\S(?:{_EXTENSION}\b|{_NUMBER})", line)
