"""Reads a photo library's descriptions as captions, from XMP sidecars and from the images themselves."""

from collections import Counter
from pathlib import Path

from modcap.data.annotations.folders import split_of
from modcap.data.images.picture import walk_images
from modcap.data.records import Record
from modcap.data.xmp.library import Description, Library
from modcap.errors import DataError, summarize
from modcap.utils.console import log, track


def read_descriptions(folder: Path) -> list[Record]:
    """Give each image in ``folder`` its description as its caption. Returns nothing if no image has one.

    Raises:
        MissingExtraError: There are images, and ExifTool is not installed.
    """
    images = [image for image in walk_images(folder, Counter()) if image != folder]
    if not images:
        return []
    found: dict[Path, Description] = {}
    failures = []
    with Library(f"{folder} has no annotation files, and reading its images' descriptions") as library:
        for image in track(images, "Reading descriptions"):
            try:
                if description := library.read(image).description:
                    found[image] = description
            except DataError as error:
                failures.append(str(error))
    if failures:
        log(f"warning: {len(failures):,} images' descriptions were not read. {summarize(failures, 3, ' ')}")
    if generated := sum(description.is_generated for description in found.values()):
        log(f"{folder}: modcap wrote {generated:,} of the {len(found):,} descriptions, and nobody has edited those.")
    records = []
    for image in images:
        name, captions = image.relative_to(folder), (found[image].text,) if image in found else ()
        records.append(Record(name.as_posix(), image, captions, split_of(name.parts[0])))
    return records if found else []
