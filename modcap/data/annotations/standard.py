"""Reads the field's own formats: Karpathy, COCO and NWPU JSON, and token files such as Flickr8k's."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from modcap.data.annotations.rows import FlaggedCaptions, IsHeader
from modcap.data.annotations.tables import has_header
from modcap.data.images.picture import SUFFIXES
from modcap.data.records import Box, Record, split_name
from modcap.errors import DataError, summarize
from modcap.utils.files import read_json, read_text

_EXTENSION = f"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_NUMBER = r"(?:#[A-Za-z]+)?#\d+"  # Such as #0, or #enc#0 with the caption's language.
_CAPTION = r"\s+([^\s,;|][^\t]*)"  # After one of these separators, the line would be a table's.

_NUMBERED_FILE = re.compile(rf'"?([^\t]+?\.[\w.]+){_NUMBER}"?\s+([^\t]*)')  # a.jpg#0 A boat
_FILE = re.compile(rf'"?([^\t]+?{_EXTENSION})"?{_CAPTION}')  # a.jpg A boat
_NUMBERED_NAME = re.compile(rf'"?([^\s#,;|]+|[^\t#]+(?=\S*\t)){_NUMBER}"?{_CAPTION}')  # a#0 A boat
_BARE_NAME = re.compile(rf"((?=\S*\d)[\w/-]+){_CAPTION}")  # a1 A boat. The digit tells a name from a word.
_CLEAR_FORMS = (_NUMBERED_FILE, _FILE, _NUMBERED_NAME)


def json_reader(content: Any, is_header: IsHeader) -> Callable[[Any, Path, Path], Iterator[Record]] | None:
    """Choose the reader for COCO, Karpathy or NWPU JSON, or give ``None`` if ``content`` is none of these."""
    if not isinstance(content, dict):
        return None
    if "annotations" in content and "images" in content:
        return _read_coco
    if isinstance(content.get("images"), list) and _is_karpathy(content["images"], is_header):
        return _read_karpathy
    match next(iter(content.values()), None):
        case [{"raw": _}, *_]:
            return _read_nwpu
    return None


def read_boxes(path: Path) -> dict[int | str, tuple[Box, ...]]:
    """Read the objects of a COCO instances file, by image id."""
    coco = _coco_index(read_json(path), path)

    def box(annotation: Any, image: Any) -> Box:
        x, y, w, h = annotation["bbox"]
        label, width, height = coco.cats[annotation["category_id"]]["name"], image["width"], image["height"]
        return Box(label, x / width, y / height, (x + w) / width, (y + h) / height)

    return {key: tuple(box(entry, image) for entry in coco.imgToAnns[key]) for key, image in coco.imgs.items()}


def is_token_file(path: Path, is_header: IsHeader, has_named_columns: bool) -> bool:
    """Tell a token file by its first ten lines. Only ``a.jpg#0`` is certain: other lines may be a table's."""
    if path.suffix.lower() not in (".txt", ".token", ".tsv"):
        return False
    lines = [line.strip() for line in read_text(path).split("\n", 10)[:10] if line.strip()]
    if any(map(_NUMBERED_FILE.match, lines)):
        return True
    forms = _line_forms(lines)
    if has_named_columns or not any(_parse(line, forms) for line in lines):
        return False
    has_unknown_header = "\t" in lines[0] and not _parse(lines[0], forms)
    return not has_unknown_header and not has_header(path, is_header)


def read_token_file(path: Path, images: Path) -> list[Record]:
    lines = [line.strip() for line in read_text(path).split("\n")]
    forms = _line_forms(list(filter(None, lines))[:10])
    captions = defaultdict(list)
    for number, line in enumerate(lines, 1):
        if match := _parse(line, forms):
            captions[match[1]].append(_unquoted(match[2], line))
        elif line and (captions or not _is_title(line)):
            raise DataError(f'{path}, line {number}: expected "image.jpg#0" or "image.jpg", a tab and the caption.')
    return [Record(name, images / name, tuple(own)) for name, own in captions.items()]


def _is_karpathy(images: list[Any], is_header: IsHeader) -> bool:
    """Tell Karpathy's entries from plain rows under "images". Only his have objects under "sentences"."""
    entries = [image for image in images if isinstance(image, dict)]
    sentences = (entry["sentences"] for entry in entries if isinstance(entry.get("sentences"), list))
    if any(isinstance(sentence, dict) for own in sentences for sentence in own):
        return True
    return not any(is_header(list(entry)) for entry in entries)


@contextmanager
def _entry_errors(path: Path, section: str, number: int) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f'{path}, entry {number} of "{section}": {error} is missing.') from error
    except AttributeError as error:
        raise DataError(
            f'{path}, entry {number} of "{section}" has {error.obj!r} where text or an object belongs.'
        ) from error
    except (TypeError, ValueError) as error:
        raise DataError(f'{path}, entry {number} of "{section}" has the wrong form: {error}.') from error


def _split_of(image: Any) -> str | None:
    return split_name(image.get("split") or "") or None


def _read_karpathy(content: Any, path: Path, images: Path) -> Iterator[Record]:
    flagged = FlaggedCaptions(path)
    for number, image in enumerate(content["images"], 1):
        with _entry_errors(path, "images", number):
            yield Record(
                id=image.get("cocoid", image.get("imgid", image["filename"])),
                image=images / image.get("filepath", "") / image["filename"],
                # Not "tokens", which has typing errors in UCM-Captions.
                captions=tuple(s["raw"].strip() for s in image["sentences"] if not flagged.leave_out(s)),
                split=_split_of(image),
                scene=image.get("scene"),
                group=image.get("grouped_by"),  # In a run's references.json.
            )
    flagged.report()


def _read_nwpu(content: Any, path: Path, images: Path) -> Iterator[Record]:
    for scene, entries in content.items():
        for number, image in enumerate(entries, 1):
            with _entry_errors(path, scene, number):
                texts = [text for key, text in sorted(image.items()) if re.fullmatch(r"raw(_\d+)?", key)]
                captions, name = tuple(text.strip() for text in texts), image["filename"]
                yield Record(image.get("imgid", name), images / scene / name, captions, _split_of(image), scene)


def _coco_index(content: Any, path: Path) -> COCO:
    coco = COCO()
    coco.dataset = content
    try:
        with redirect_stdout(io.StringIO()):
            coco.createIndex()
    except (KeyError, TypeError) as error:
        raise DataError(f'{path}: every image needs an "id", and every annotation an "image_id".') from error
    if strays := [repr(key) for key in coco.imgToAnns if key not in coco.imgs]:
        raise DataError(f'{path}: there are annotations for ids that are not among its "images": {summarize(strays)}.')
    return coco


def _read_coco(content: Any, path: Path, images: Path) -> Iterator[Record]:
    notes, flagged = [], FlaggedCaptions(path)
    for number, note in enumerate(content["annotations"] or [], 1):
        with _entry_errors(path, "annotations", number):
            if not flagged.leave_out(note):
                notes.append({"id": number, "image_id": note["image_id"], "caption": note["caption"].strip()})
    flagged.report()
    coco = _coco_index({"images": content["images"], "annotations": notes}, path)
    for number, image in enumerate(coco.dataset["images"], 1):
        with _entry_errors(path, "images", number):
            captions = tuple(note["caption"] for note in coco.imgToAnns[image["id"]])
            split = _split_of(image)
            yield Record(image["id"], images / image.get("file_name", str(image["id"])), captions, split)


def _line_forms(first_lines: Sequence[str]) -> Sequence[re.Pattern[str]]:
    """Choose the patterns for lines. A bare name looks like a title or a wrapped caption, so all must have one."""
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
    """Tell whether a line above the first caption is a title, which it is unless it names an image."""
    return not re.search(rf"\S(?:{_EXTENSION}\b|{_NUMBER})", line)
