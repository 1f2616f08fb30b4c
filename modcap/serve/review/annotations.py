"""Reads an annotation file's captions, and writes a copy of it in which only some images' captions differ.

A caption that is edited keeps its row or entry, and so all that is said beside it. One that is added gets a copy of
its neighbour's.
"""

import csv
import io
import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from modcap.data.annotations.reading import read_annotations
from modcap.data.annotations.rows import (
    COLUMNS_ADVICE,
    FlaggedCaptions,
    Row,
    captions_in,
    column_places,
    has_image_and_caption,
    name_of,
    row_fields,
)
from modcap.data.annotations.standard import is_token_file, json_reader
from modcap.data.annotations.tables import is_json_lines, parse_json, read_rows
from modcap.data.images.windows import Window
from modcap.data.names import name_in
from modcap.errors import DataError
from modcap.inference.writers.tables import as_text
from modcap.text.tokenizer import tokenize

_MARK = "\N{BYTE ORDER MARK}"
_TOKEN_LINE = re.compile(r"(?P<name>[^\t]+?(?=(?:#\d+)?\t)|\S+?)(?P<number>#\d+)?(?P<gap>[\t ]+)(?P<caption>.*?)\s*")
_LOST_BY_OPENPYXL = re.compile(
    r"xl/(drawings/drawing|charts|media|pivot|vbaProject|slicer|threadedComments|connections|ctrlProps|embeddings)"
)


class Entry(NamedTuple):
    """An image as the file names it, and the window of its tile."""

    name: str
    window: Window | None = None


Captions = Mapping[Entry, list[str]]


class RowEdits(NamedTuple):
    """The rows that take the place of each row that changes, by its index; and the rows of images that had none."""

    replaced: dict[int, list[Row]]
    added: list[Row]


@dataclass(frozen=True)
class AnnotationFile:
    """An annotation file, whose names start from ``folder``. A table of tiles also has the columns of their windows."""

    path: Path
    folder: Path
    columns: Mapping[str, str] = field(default_factory=dict)
    is_tiled: bool = False

    def read(self) -> dict[Entry, list[str]]:
        captions: dict[Entry, list[str]] = defaultdict(list)
        if self.is_tiled:
            for row in self._rows():
                captions[self._entry(row)] += self._captions(row)
        else:
            for record in read_annotations(self.path, self.folder, self.columns, with_images=False):
                captions[Entry(name_in(self.folder, record.image).as_posix())] += record.captions
        return dict(captions)

    def write_copy(self, target: Path, changed: Captions) -> None:
        """Write the file to ``target``, with the ``changed`` captions in place of those images' own.

        Raises:
            DataError: Its form cannot be written, or the copy would not read back as it should.
        """
        expected, suffix = self.read() | dict(changed), self.path.suffix.lower()
        if suffix == ".parquet":
            self._write_parquet(target, changed)
        elif suffix in (".xlsx", ".xlsm"):
            self._write_workbook(target, changed)
        else:
            original = self.path.read_bytes().decode()
            text = original.removeprefix(_MARK)
            mark = _MARK if text != original else ""
            target.write_bytes((mark + self._text_editor()(text, changed)).encode(errors="backslashreplace"))
        found = AnnotationFile(target, self.folder, self.columns, self.is_tiled).read()
        for entry in expected.keys() | found.keys():
            if sorted(expected.get(entry, [])) != sorted(found.get(entry, [])):
                raise self._unwritable(f"the captions of {entry.name} would not read back as they are")

    def _text_editor(self) -> Callable[[str, Captions], str]:
        if is_json_lines(self.path):
            return self._json_lines
        if self.path.suffix.lower() == ".json":
            return self._json
        return self._token_lines if is_token_file(self.path, self._is_header, bool(self.columns)) else self._csv

    def _unwritable(self, reason: str) -> DataError:
        return DataError(f"{self.path.name} cannot be written: {reason}. Choose Export for a new table.")

    # Tables of any format.

    def _is_header(self, names: Sequence[str]) -> bool:
        return has_image_and_caption(names, self.columns)

    def _rows(self) -> list[Row]:
        return list(read_rows(self.path, self._is_header, COLUMNS_ADVICE))

    def _named(self, name: str) -> Entry:
        return Entry(name_in(self.folder, self.folder / name.replace("\\", "/")).as_posix())

    def _entry(self, row: Row) -> Entry:
        entry = self._named(row_fields(row, self.path, self.columns)["image"])
        if not self.is_tiled:
            return entry
        cells = dict(row.cells)
        edges = [name_of(cells.get(name)) for name in Window._fields]
        if not all(map(str.isdecimal, edges)):
            raise DataError(f"{self.path}, {row.place}: a tile needs its {', '.join(Window._fields)} in pixels.")
        return Entry(entry.name, Window(*map(int, edges)))

    def _captions(self, row: Row) -> list[str]:
        places = column_places(row.header, self.columns)["caption"]
        return [text for place in places for text in captions_in(row.cells[place][1], self.path, row)]

    def _edits(self, rows: Sequence[Row], changed: Captions) -> RowEdits:
        captioned = [row for row in rows if self._is_header(row.header)]
        if not captioned:
            raise self._unwritable("its captions are not in a column of their own")
        flagged, rows_of = FlaggedCaptions(self.path), defaultdict(list)
        for index, row in enumerate(rows):
            if not flagged.leave_out(dict(row.cells)):
                rows_of[self._entry(row)].append(index)
        edits = RowEdits({}, [])
        for entry, captions in changed.items():
            if entry not in rows_of:
                edits.added.extend(self._holding(self._blank_row(entry, captioned[-1]), captions))
                continue
            old = {index: self._captions(rows[index]) for index in rows_of[entry]}
            for index, own in zip(old, _shared_out(list(old.values()), captions), strict=True):
                if own != old[index]:
                    edits.replaced[index] = self._holding(rows[index], own)
        return edits

    def _blank_row(self, entry: Entry, like: Row) -> Row:
        places = column_places(like.header, self.columns)
        known: dict[str, Any] = {like.header[place]: entry.name for place in places["image"]}
        known |= {like.header[place]: [] for place in places["caption"] if isinstance(like.cells[place][1], list)}
        known |= entry.window._asdict() if entry.window else {}
        return Row("a new row", [(name, known.get(name)) for name in like.header])

    def _holding(self, row: Row, captions: list[str]) -> list[Row]:
        """Give as many copies of ``row`` as it takes to hold ``captions``: in a list, or one to a caption's column."""
        if not column_places(row.header, self.columns)["caption"]:
            row = Row(row.place, [*row.cells, (self.columns.get("caption", "caption").split(",")[0], None)])
        places = column_places(row.header, self.columns)["caption"]
        cell, values = row.cells[places[0]][1], list[Any](captions)
        if captions and isinstance(cell, list):
            values = [captions]
        elif captions and isinstance(cell, str) and cell and captions_in(cell, self.path, row) != [cell.strip()]:
            values = [json.dumps(captions, ensure_ascii=False) if cell.startswith('["') else repr(captions)]
        copies = []
        for first in range(0, len(values), len(places)):
            new = dict(zip_longest(places, values[first : first + len(places)], fillvalue=""))
            cells = [(name, new.get(place, old)) for place, (name, old) in enumerate(row.cells)]
            copies.append(Row(row.place, cells))
        return copies

    # Each format.

    def _csv(self, text: str, changed: Captions) -> str:
        """Rewrite only the lines that change."""
        lines, rows = _lines(text), self._rows()
        if not rows:
            raise self._unwritable("it has no row to go by")
        delimiter = next(d for d in ",\t;|" if any(map(self._is_header, islice(_reader(lines, d), _number(rows[0])))))
        edits, ending = self._edits(rows, changed), line_ending(text)

        def written(copies: list[Row], old: Row | None, stored: list[str]) -> str:
            table = csv.writer(content := io.StringIO(), delimiter=delimiter, lineterminator=ending)
            for copy in copies:
                cells = stored + [""] * (len(copy.cells) - len(stored))
                for place, value in _differences(old, copy):
                    cells[place] = as_text(value)
                table.writerow(cells)
            return content.getvalue()

        for index, copies in edits.replaced.items():
            start = _number(rows[index]) - 1
            reader = _reader((lines[number] for number in range(start, len(lines))), delimiter)
            stored = next(reader)
            lines[start : start + reader.line_num] = [written(copies, rows[index], stored)] + [""] * (
                reader.line_num - 1
            )
        return _ended("".join(lines), ending, written(edits.added, None, []))

    def _json_lines(self, text: str, changed: Captions) -> str:
        lines, rows, ending = _lines(text), self._rows(), line_ending(text)
        edits = self._edits(rows, changed)

        def written(copies: list[Row]) -> str:
            return "".join(json.dumps(dict(copy.cells), ensure_ascii=False) + ending for copy in copies)

        for index, copies in edits.replaced.items():
            lines[_number(rows[index]) - 1] = written(copies)
        return _ended("".join(lines), ending, written(edits.added))

    def _token_lines(self, text: str, changed: Captions) -> str:
        """Write an image's captions where its first one was, and number them again if they had numbers."""
        lines, ending, left = _lines(text), line_ending(text), dict(changed)
        matches = {number: found for number, line in enumerate(lines) if (found := _TOKEN_LINE.fullmatch(line))}

        def written(name: str, captions: list[str], like: re.Match[str]) -> str:
            names = (f"{name}#{number}" if like["number"] else name for number in count())
            return "".join(f"{next(names)}{like['gap']}{caption}{ending}" for caption in captions)

        for number, found in matches.items():
            if (entry := self._named(found["name"])) in changed:
                lines[number] = written(found["name"], left.pop(entry, []), found)
        added = "".join(written(entry.name, captions, matches[max(matches)]) for entry, captions in left.items())
        return _ended("".join(lines), ending, added)

    def _json(self, text: str, changed: Captions) -> str:
        content = parse_json(text, str(self.path))
        if json_reader(content, self._is_header):
            if "images" not in content:
                raise self._unwritable("it is in NWPU's layout")
            (self._edit_coco if "annotations" in content else self._edit_karpathy)(content, changed)
        elif lists := [
            own for own in (content.values() if isinstance(content, dict) else [content]) if _are_objects(own)
        ]:
            self._edit_objects(lists, changed)
        elif isinstance(content, dict) and not self._is_header(list(content)) and not _has_objects(content):
            self._edit_names(content, changed)
        else:
            raise self._unwritable("it is not a list of objects")
        indent = re.match(r"\s*[\[{]\r?\n([ \t]*)", text)
        written = json.dumps(content, indent=indent and indent[1], ensure_ascii=text.isascii() and "\\u" in text)
        return written.replace("\n", line_ending(text)) + text[len(text.rstrip()) :]

    def _edit_objects(self, lists: list[list[dict[str, Any]]], changed: Captions) -> None:
        lists = [own for own in lists if any(self._is_header(list(entry)) for entry in own)]
        rows = [Row("an entry", list(entry.items())) for entry in chain(*lists)]
        edits, indices = self._edits(rows, changed), count()
        for own in lists:
            copies = (edits.replaced.get(index, [rows[index]]) for index in islice(indices, len(own)))
            own[:] = [dict(copy.cells) for copy in chain(*copies)]
        lists[0] += [dict(copy.cells) for copy in edits.added]

    def _edit_names(self, content: dict[str, Any], changed: Captions) -> None:
        """Edit an object that maps each image's name to its caption, or to a list of them."""
        keys, has_lists = {self._named(key): key for key in content}, any(isinstance(v, list) for v in content.values())
        for entry, captions in changed.items():
            content[keys.get(entry, entry.name)] = captions if has_lists or len(captions) > 1 else captions[0]

    def _edit_coco(self, content: dict[str, Any], changed: Captions) -> None:
        images, notes, flagged = content["images"], content["annotations"] or [], FlaggedCaptions(self.path)
        ids = {self._named(image.get("file_name", str(image["id"]))): image["id"] for image in images}
        image_ids, note_ids, indices_of = _unused_ids(images, "id"), _unused_ids(notes, "id"), defaultdict(list)
        for index, note in enumerate(notes):
            if not flagged.leave_out(note):
                indices_of[note["image_id"]].append(index)
        places = [[note] for note in notes]
        for entry, captions in changed.items():
            if entry not in ids:
                ids[entry] = next(image_ids)
                images.append({"id": ids[entry], "file_name": entry.name})
            if not (indices := indices_of[ids[entry]]):
                places.append([{"image_id": ids[entry], "id": next(note_ids), "caption": text} for text in captions])
                continue
            old = [[notes[index]["caption"].strip()] for index in indices]
            for index, before, own in zip(indices, old, _shared_out(old, captions), strict=True):
                if own != before:
                    places[index] = [notes[index] | {"caption": text} for text in own]
                    for added in places[index][1:]:
                        added["id"] = next(note_ids)
        content["annotations"] = list(chain(*places))

    def _edit_karpathy(self, content: dict[str, Any], changed: Captions) -> None:
        images, flagged = content["images"], FlaggedCaptions(self.path)
        by_entry = {self._named(str(Path(image.get("filepath", ""), image["filename"]))): image for image in images}
        image_ids = _unused_ids(images, "imgid")
        sentence_ids = _unused_ids([sentence for image in images for sentence in image["sentences"]], "sentid")
        for entry, captions in changed.items():
            if not (image := by_entry.get(entry)):
                image = {"filename": entry.name, "imgid": next(image_ids), "split": "train", "sentences": []}
                images.append(image)
            old = [sentence for sentence in image["sentences"] if not flagged.leave_out(sentence)] or [{"raw": ""}]
            new = []
            for sentence, own in zip(old, _shared_out([[s["raw"].strip()] for s in old], captions), strict=True):
                for number, text in enumerate(own):
                    edited = {} if text == sentence["raw"].strip() else {"raw": text, "tokens": tokenize(text)}
                    is_added = number or not sentence["raw"]
                    new.append(sentence | edited | ({"sentid": next(sentence_ids)} if is_added else {}))
            image["sentences"] = new + [sentence for sentence in image["sentences"] if sentence not in old]
            if "sentids" in image:
                image["sentids"] = [sentence["sentid"] for sentence in image["sentences"] if "sentid" in sentence]

    def _write_parquet(self, target: Path, changed: Captions) -> None:
        import pyarrow
        import pyarrow.parquet

        rows, table = self._rows(), pyarrow.parquet.read_table(self.path)
        edits = self._edits(rows, changed)
        new: list[tuple[int | None, Row]] = [
            (index, copy) for index, row in enumerate(rows) for copy in edits.replaced.get(index, [row])
        ]
        new += [(None, copy) for copy in edits.added]
        table = table.take(pyarrow.array([index for index, _ in new], pyarrow.int64()))
        columns: dict[int, list[Any]] = {}
        for number, (index, copy) in enumerate(new):
            for place, value in _differences(None if index is None else rows[index], copy):
                if place not in columns:
                    columns[place] = table.column(place).to_pylist()
                columns[place][number] = value
        try:
            for place, values in columns.items():
                table = table.set_column(place, table.field(place), pyarrow.array(values, table.field(place).type))
            pyarrow.parquet.write_table(table, target)
        except pyarrow.ArrowException as error:
            raise self._unwritable(f"a column's type does not take the new values ({error})") from error

    def _write_workbook(self, target: Path, changed: Captions) -> None:
        """Move no row, so that formatting stays with its cells. Further rows go at the end."""
        import openpyxl

        with ZipFile(self.path) as archive:
            # A sheet's extensions hold its sparklines, and drop-down lists whose choices are on another sheet.
            sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
            has_more = any(map(_LOST_BY_OPENPYXL.match, archive.namelist())) or any(b"<x14:" in own for own in sheets)
        book = openpyxl.load_workbook(io.BytesIO(self.path.read_bytes()), rich_text=True)
        if has_more or any(cell.data_type == "f" for sheet in book.worksheets for row in sheet.rows for cell in row):
            raise self._unwritable("it has formulas, charts, pictures, macros or the like, which would be lost")
        if not (rows := self._rows()):
            raise self._unwritable("it has no row to go by")
        edits = self._edits(rows, changed)
        sheet = next(
            sheet
            for sheet in book.worksheets
            for cells in sheet.iter_rows(max_row=min(sheet.max_row, _number(rows[0])), values_only=True)
            if self._is_header(list(map(name_of, cells)))
        )
        free_numbers = count(_number(rows[-1]) + 1)

        def put(number: int, values: Iterator[tuple[int, Any]]) -> None:
            for place, value in values:
                cell = sheet.cell(number, place + 1)
                cell.value = None if value == "" else value
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # Even if it begins like a formula.

        for index, copies in edits.replaced.items():
            number = _number(rows[index])
            stored = [cell.value for cell in sheet[number]]
            put(number, enumerate([""] * len(stored)) if not copies else _differences(rows[index], copies[0]))
            for copy in copies[1:]:
                put(next(free_numbers), chain(enumerate(stored), _differences(rows[index], copy)))
        for copy in edits.added:
            put(next(free_numbers), _differences(None, copy))
        book.save(target)


def _shared_out(old: Sequence[Sequence[str]], new: Sequence[str]) -> list[list[str]]:
    """Share the ``new`` captions out among the rows that hold the ``old``, so that each stays in its row if it can."""
    row_of, before = [row for row, own in enumerate(old) for _ in own] or [0], list(chain(*old))
    matcher = SequenceMatcher(None, before, new, autojunk=False)
    spans = [opcode[1:] for opcode in matcher.get_opcodes()]
    # Among equal captions, the matcher would take an edit of the first for a new row, and delete the last row.
    if sum(map(operator.eq, before, new)) >= sum(block.size for block in matcher.get_matching_blocks()):
        spans = [(0, len(before), 0, len(new))]
    shares: list[list[str]] = [[] for _ in old]
    for start, end, first, last in spans:
        for step, caption in enumerate(new[first:last]):
            shares[row_of[max(0, min(start + step, end - 1))]].append(caption)
    return shares


def _differences(old: Row | None, new: Row) -> Iterator[tuple[int, Any]]:
    """Give the place and the value of each cell that ``new`` changes, or fills if it is a new row."""
    for place, (_, value) in enumerate(new.cells):
        if value is not (old.cells[place][1] if old else None):
            yield place, value


def _number(row: Row) -> int:
    """Give the line or the row of the sheet at which a row begins, from 1."""
    return int(row.place.split()[-1])


def _lines(text: str) -> list[str]:
    return list(io.StringIO(text, newline=""))


def line_ending(text: str) -> str:
    return found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"


def _ended(text: str, ending: str, added: str) -> str:
    """Put further lines after a text, which may lack its last line break."""
    return text + ending + added if added and not text.endswith(("\n", "\r")) else text + added


def _reader(lines: Any, delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")


def _are_objects(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, dict) for value in values)


def _has_objects(content: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in content.values())


def _unused_ids(entries: Sequence[dict[str, Any]], key: str) -> Iterator[int]:
    return count(1 + max((entry[key] for entry in entries if isinstance(entry.get(key), int)), default=0))
