"""Turns chat conversations and Label Studio exports into plain rows of an image and its captions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from modcap.data.annotations.rows import Row, column_places, text_of
from modcap.data.annotations.tables import parse_json
from modcap.data.names import has_image_suffix
from modcap.errors import DataError, summarize
from modcap.utils.console import log

_ASSISTANT_ROLES = ("gpt", "assistant", "model")


def plain_rows(rows: Iterable[Row], path: Path, named: Mapping[str, str]) -> Iterator[Row]:
    """Rewrite conversations and Label Studio tasks as plain rows. Rows of any other kind pass as they are."""
    text_only = longer = 0
    for row in rows:
        entry = dict(row.cells)
        try:
            turns = entry.get("conversations", entry.get("messages"))
            if turns is not None and not column_places(row.header, named)["caption"]:
                row = _with_chat_image(row, turns)
                if not _has_image_name(row, named):
                    text_only += 1
                    continue
                answers = _answers(turns)
                longer += len(answers) > 1
                row = Row(row.place, [*row.cells, ("caption", answers[:1])])
            elif isinstance(entry.get("data"), dict) and "annotations" in entry:
                row = Row(row.place, _label_studio_cells(entry, named))
            elif "annotation_id" in entry and "annotator" in entry:
                row = Row(row.place, _flat_label_studio_cells(entry, named, f"{path}, {row.place}"))
        except KeyError as error:
            raise DataError(f"{path}, {row.place}: {error} is missing.") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise DataError(f"{path}, {row.place} has the wrong form: {error}.") from error
        yield row
    if text_only:
        log(f"{path}: left out the conversations that have no image ({text_only}).")
    if longer:
        log(f"{path}: only the first answer is a caption in the conversations that have several ({longer}).")


def _parts(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a turn's content as a list of parts. LLaVA calls it ``value``, and either may be plain text."""
    content = turn["value"] if "value" in turn else turn["content"]
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"text": part} for part in parts]


def _answers(turns: list[dict[str, Any]]) -> list[str]:
    answers = []
    for turn in turns:
        speaker = turn["role"] if "role" in turn else turn["from"]
        if speaker.lower() in _ASSISTANT_ROLES:
            answers.append(" ".join(filter(None, (text_of(part.get("text")) for part in _parts(turn)))))
    return answers


def _with_chat_image(row: Row, turns: list[dict[str, Any]]) -> Row:
    """Put a conversation's image under ``image``, from the list ``images`` or from a part of a turn."""
    entry = dict(row.cells)
    if entry.get("image"):
        return row
    images = entry.get("images") or [name for turn in turns for part in _parts(turn) if (name := _part_image(part))]
    if not images:
        return row
    entry["image"] = images[0] if isinstance(images, list) and len(images) == 1 else images
    return Row(row.place, list(entry.items()))


def _part_image(part: dict[str, Any]) -> str | None:
    address = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
    if isinstance(address, dict):
        address = address["url"]
    if not address:
        return None
    if address.startswith("data:"):
        raise ValueError("its image is inside it. Save the image as a file, and name that")
    return _file_name(address.removeprefix("file://"))


def _has_image_name(row: Row, named: Mapping[str, str]) -> bool:
    """Tell whether a conversation names an image. Its ``id`` is its own, and does not count."""
    cells = [(name, cell) for name, cell in row.cells if name != "id" and cell]
    return bool(column_places([name for name, _ in cells], named)["image"])


def _label_studio_cells(task: dict[str, Any], named: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Read a task of Label Studio's JSON export. Its captions are what was typed about the whole image."""
    typed: dict[str, list[Any]] = defaultdict(list)
    for annotation in task["annotations"] or []:
        if not annotation.get("was_cancelled"):
            for result in annotation["result"]:
                if result.get("type") == "textarea" and "x" not in result["value"]:  # A region has a position.
                    text = result["value"]["text"]
                    typed[result["from_name"].strip()] += text if isinstance(text, list) else [text]
    # Text that came with the task is a prompt or a draft.
    given = {name: cell for name, cell in task["data"].items() if not column_places([name], named)["caption"]}
    return [*_with_image(given, named), *typed.items()]


def _flat_label_studio_cells(task: dict[str, Any], named: Mapping[str, str], place: str) -> list[tuple[str, Any]]:
    """Read a row of Label Studio's JSON-MIN, CSV or TSV export, in which several texts may come as an object."""
    for name, cell in task.items():
        if isinstance(cell, str) and cell.startswith('{"text":'):
            cell = parse_json(cell, place)
        if isinstance(cell, dict) and "text" in cell:
            task[name] = cell["text"]
    return _with_image(task, named)


def _with_image(data: dict[str, Any], named: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Give the cells, with the image's address as a file name. The labelling template names that field."""
    addresses = [name for name, cell in data.items() if isinstance(cell, str) and _is_image(cell)]
    if known := column_places(addresses, named)["image"]:
        addresses = [addresses[known[0]]]
    if len(addresses) > 1:
        raise ValueError(f"{summarize(addresses)} are all images. Choose one with --columns image=NAME")
    if not addresses:
        return list(data.items())
    address = data[addresses[0]]
    cells = [(name, cell) for name, cell in data.items() if not _is_only_a_name(name, named)]
    if not column_places(list(data), named)["id"]:
        cells.append(("image_id", address))
    return [(named.get("image", "file_name"), _file_name(address)), *cells]


def _is_only_a_name(column: str, named: Mapping[str, str]) -> bool:
    places = column_places([column], named)
    return bool(places["image"]) and not places["id"]


def _is_image(address: str) -> bool:
    return "\n" not in address and has_image_suffix(_file_name(address))


def _file_name(address: str) -> str:
    """Give the file in ``/data/local-files/?d=a/b.jpg``, ``s3://bucket/a/b.jpg`` or ``/data/upload/3/1a2b-b.jpg``."""
    if "/local-files/?d=" in address:
        return parse_qs(address.partition("?")[2].replace("+", "%2B")).get("d", [""])[0]
    if address.startswith(("http://", "https://", "s3://", "gs://", "azure-blob://", "/data/upload/")):
        return unquote(urlsplit(address).path).lstrip("/")
    return address
