"""Readers of annotation files."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from modcap.data.records import Box, Record
from modcap.errors import DataError, some
from modcap.files import read_json, read_text

# Karpathy's "restval" is the part of COCO's validation images that his split trains on.
_SPLIT_NAMES = {"restval": "train", "training": "train", "dev": "val", "valid": "val", "validation": "val"}


def read_annotations(path: Path, images: Path | None = None) -> list[Record]:
    """Read Karpathy JSON, COCO JSON or a Flickr token file. Images are in ``images``, or else beside the file."""
    if path.suffix.lower() in (".txt", ".token"):
        return _read_flickr(path, images or path.parent)
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DataError(f'{path}: expected Karpathy or COCO JSON, an object with a list of "images".')
    reader = _read_coco if "annotations" in content else _read_karpathy
    return list(reader(content, path, images or path.parent))


def split_name(name: str) -> str:
    name = name.strip().lower()
    return _SPLIT_NAMES.get(name, name)


@contextmanager
def _entry(path: Path, section: str, number: int) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f'{path}, entry {number} of "{section}": {error} is missing.') from error
    except (TypeError, AttributeError, ValueError) as error:
        raise DataError(f'{path}, entry {number} of "{section}" has the wrong form: {error}.') from error


def _read_karpathy(content: Any, path: Path, images: Path) -> Iterator[Record]:
    for number, image in enumerate(content["images"], 1):
        with _entry(path, "images", number):
            yield Record(
                id=image.get("cocoid", image.get("imgid", image["filename"])),
                image=images / image.get("filepath", "") / image["filename"],
                # Not "tokens", which has typing errors in UCM-Captions.
                captions=tuple(sentence["raw"].strip() for sentence in image["sentences"]),
                split=split_name(image["split"]) if "split" in image else None,
                scene=image.get("scene"),
            )


def _read_flickr(path: Path, images: Path) -> list[Record]:
    captions = defaultdict(list)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if match := re.fullmatch(r"(.+?)#\d+\s+(.*)", line.strip()):
            captions[match[1]].append(match[2])
        elif line.strip():
            raise DataError(f'{path}, line {number}: expected "image.jpg#0", a tab and the caption.')
    return [Record(name, images / name, tuple(own)) for name, own in captions.items()]


def _coco_index(content: Any, path: Path) -> COCO:
    coco = COCO()
    coco.dataset = content
    try:
        with redirect_stdout(io.StringIO()):
            coco.createIndex()
    except (KeyError, TypeError) as error:
        raise DataError(
            f'{path}: every image needs an "id", and every annotation an "id" and an "image_id".'
        ) from error
    if strays := [key for key in coco.imgToAnns if key not in coco.imgs]:
        raise DataError(f'{path}: there are annotations for ids that are not among its "images": {some(strays)}.')
    return coco


def _read_coco(content: Any, path: Path, images: Path) -> Iterator[Record]:
    # Captions have no category, but pycocotools looks for one if the file lists any.
    coco = _coco_index({key: content[key] for key in ("images", "annotations")}, path)
    for number, image in enumerate(content["images"], 1):
        with _entry(path, "images", number):
            captions = tuple(annotation["caption"].strip() for annotation in coco.imgToAnns[image["id"]])
            yield Record(image["id"], images / image.get("file_name", str(image["id"])), captions)


def read_boxes(path: Path) -> dict[int | str, tuple[Box, ...]]:
    """The objects of a COCO instances file, by image id."""
    coco = _coco_index(read_json(path), path)

    def box(annotation: Any, width: int, height: int) -> Box:
        (x, y, w, h), label = annotation["bbox"], coco.cats[annotation["category_id"]]["name"]
        return Box(label, x / width, y / height, (x + w) / width, (y + h) / height)

    return {key: tuple(box(a, i["width"], i["height"]) for a in coco.imgToAnns[key]) for key, i in coco.imgs.items()}
