"""Reads a folder of class folders, in which each image's caption and scene are its folder's name."""

import unicodedata
from collections import Counter
from pathlib import Path

from modcap.data.annotations.folders import split_of
from modcap.data.images.picture import walk_images
from modcap.data.records import Record, folded
from modcap.errors import summarize
from modcap.utils.console import log


def read_class_folders(folder: Path) -> list[Record]:
    """Read ``CLASS/image`` or ``SPLIT/CLASS/image``. Folders that every image lies in are passed through.

    An image outside any class has no caption. Returns nothing if there are fewer than two classes.
    """
    images = [image for image in walk_images(folder, Counter()) if image != folder]
    places = [list(image.relative_to(folder).parent.parts) for image in images]
    splits: list[str | None] = [None] * len(images)
    while tops := {place[0] for place in places if place}:
        if all(map(split_of, tops)):
            splits = [split_of(place[0]) if place else None for place in places]
        elif len(tops) > 1:
            break
        places = [place[1:] for place in places]
    # macOS stores a name's accents apart from its letters.
    names = [unicodedata.normalize("NFC", place[0]).strip() if place else None for place in places]
    spellings = {folded(name): name for name in reversed(names) if name}
    if len(spellings) < 2:
        return []
    log(f"{folder}: the captions are its {len(spellings)} folders' names: {summarize(sorted(spellings.values()))}.")
    scenes = [name and folded(name) for name in names]
    return [
        Record(image.relative_to(folder).as_posix(), image, (spellings[scene],) if scene else (), split, scene)
        for image, split, scene in zip(images, splits, scenes, strict=True)
    ]
