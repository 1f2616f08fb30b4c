"""The field's own formats: Karpathy, COCO and NWPU JSON."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from modcap.data.annotations.flags import FlaggedCaptions
from modcap.data.annotations.rows import IsHeader
from modcap.data.records import Box, Record, split_name
from modcap.errors import DataError, some
from modcap.utils.files import read_json


def json_reader(content: Any, is_header: IsHeader) -> Callable[[Any, Path, Path], Iterator[Record]] | None:
    """The reader for ``content``, if it has one of the formats here."""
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


def _is_karpathy(images: list[Any], is_header: IsHeader) -> bool:
    """Plain rows may lie under "images" too. Theirs are the captions that are not objects under "sentences"."""
    entries = [image for image in images if isinstance(image, dict)]
    sentences = (entry["sentences"] for entry in entries if isinstance(entry.get("sentences"), list))
    if any(isinstance(sentence, dict) for own in sentences for sentence in own):
        return True
    return not any(is_header(list(entry)) for entry in entries)


@contextmanager
def _entry(path: Path, section: str, number: int) -> Iterator[None]:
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


def _read_karpathy(content: Any, path: Path, images: Path) -> Iterator[Record]:
    flagged = FlaggedCaptions(path)
    for number, image in enumerate(content["images"], 1):
        with _entry(path, "images", number):
            yield Record(
                id=image.get("cocoid", image.get("imgid", image["filename"])),
                image=images / image.get("filepath", "") / image["filename"],
                # Not "tokens", which has typing errors in UCM-Captions.
                captions=tuple(s["raw"].strip() for s in image["sentences"] if not flagged.leave_out(s)),
                split=split_name(image.get("split") or "") or None,
                scene=image.get("scene"),
            )
    flagged.report()


def _read_nwpu(content: Any, path: Path, images: Path) -> Iterator[Record]:
    for scene, entries in content.items():
        for number, image in enumerate(entries, 1):
            with _entry(path, scene, number):
                captions = tuple(
                    text.strip() for key, text in sorted(image.items()) if re.fullmatch(r"raw(_\d+)?", key)
                )
                name, split = image["filename"], split_name(image.get("split") or "") or None
                yield Record(image.get("imgid", name), images / scene / name, captions, split, scene)


def _coco_index(content: Any, path: Path) -> COCO:
    coco = COCO()
    coco.dataset = content
    try:
        with redirect_stdout(io.StringIO()):
            coco.createIndex()
    except (KeyError, TypeError) as error:
        raise DataError(f'{path}: every image needs an "id", and every annotation an "image_id".') from error
    if strays := [repr(key) for key in coco.imgToAnns if key not in coco.imgs]:
        raise DataError(f'{path}: there are annotations for ids that are not among its "images": {some(strays)}.')
    return coco


def _read_coco(content: Any, path: Path, images: Path) -> Iterator[Record]:
    notes, flagged = [], FlaggedCaptions(path)
    for number, note in enumerate(content["annotations"] or [], 1):
        with _entry(path, "annotations", number):
            if not flagged.leave_out(note):
                notes.append({"id": number, "image_id": note["image_id"], "caption": note["caption"].strip()})
    flagged.report()
    coco = _coco_index({"images": content["images"], "annotations": notes}, path)
    for number, image in enumerate(coco.dataset["images"], 1):
        with _entry(path, "images", number):
            captions = tuple(note["caption"] for note in coco.imgToAnns[image["id"]])
            split = split_name(image.get("split") or "") or None
            yield Record(image["id"], images / image.get("file_name", str(image["id"])), captions, split)


def read_boxes(path: Path) -> dict[int | str, tuple[Box, ...]]:
    """The objects of a COCO instances file, by image id."""
    coco = _coco_index(read_json(path), path)

    def box(annotation: Any, width: int, height: int) -> Box:
        (x, y, w, h), label = annotation["bbox"], coco.cats[annotation["category_id"]]["name"]
        return Box(label, x / width, y / height, (x + w) / width, (y + h) / height)

    return {key: tuple(box(a, i["width"], i["height"]) for a in coco.imgToAnns[key]) for key, i in coco.imgs.items()}
