"""Readers of annotation files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modcap.data.records import Box, Record
from modcap.errors import DataError
from modcap.files import read_json

# Karpathy's "restval" is the part of COCO's validation images that his split trains on.
_SPLIT_NAMES = {"restval": "train", "training": "train", "dev": "val", "valid": "val", "validation": "val"}


def read_annotations(path: Path, images: Path | None = None) -> list[Record]:
    """Read Karpathy or COCO JSON. Images are in ``images``, or else beside the file."""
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


def _read_coco(content: Any, path: Path, images: Path) -> Iterator[Record]:
    captions = defaultdict(list)
    for number, annotation in enumerate(content["annotations"], 1):
        with _entry(path, "annotations", number):
            captions[str(annotation["image_id"])].append(annotation["caption"].strip())
    for number, image in enumerate(content["images"], 1):
        with _entry(path, "images", number):
            key = image["id"]
            yield Record(key, images / image.get("file_name", str(key)), tuple(captions[str(key)]))


def read_boxes(path: Path) -> dict[int | str, tuple[Box, ...]]:
    """The objects of a COCO instances file, by image id."""
    content = read_json(path)
    labels = {category["id"]: category["name"] for category in content["categories"]}
    sizes = {image["id"]: (image["width"], image["height"]) for image in content["images"]}
    boxes: dict[int | str, tuple[Box, ...]] = dict.fromkeys(sizes, ())
    for number, annotation in enumerate(content["annotations"], 1):
        with _entry(path, "annotations", number):
            (x, y, w, h), (width, height) = annotation["bbox"], sizes[annotation["image_id"]]
            edges = x / width, y / height, (x + w) / width, (y + h) / height
            boxes[annotation["image_id"]] += (Box(labels[annotation["category_id"]], *edges),)
    return boxes
