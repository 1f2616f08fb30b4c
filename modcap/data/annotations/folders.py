"""Reads folders whose layout pairs images with captions: sidecar files, and the shards of a Parquet dataset."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from modcap.data.annotations.rows import Row, column_places
from modcap.data.annotations.tables import parquet_rows
from modcap.data.images.picture import walk_images
from modcap.data.records import SPLITS, Record, folded, split_name
from modcap.errors import DataError, summarize
from modcap.utils.console import log
from modcap.utils.files import read_text

_SIDECAR_SUFFIXES = (".txt", ".caption")  # An image that has both takes the first.

TextFiles = dict[tuple[str, str], list[Path]]


def split_of(name: str) -> str | None:
    """Give the split that a folder or a shard is named for, if any."""
    return split if (split := split_name(name)) in SPLITS else None


def read_sidecars(folder: Path, images: Path) -> list[Record]:
    """Give each image a caption for each line of ``photo.txt``, ``photo.jpg.txt`` or ``photo.caption``.

    Returns nothing if no image has such a file.
    """
    found = (image.relative_to(images) for image in walk_images(images, Counter()) if image != images)
    names = [name for name in found if not any(part.startswith(".") for part in name.parts)]  # As .ipynb_checkpoints.
    texts = {parent: text_files(folder / parent) for parent in dict.fromkeys(name.parent for name in names)}
    records: list[Record] = []
    owners: dict[Path, Path] = {}
    unread: set[Path] = set()
    for name in names:
        sidecars, others = sidecars_of(name, texts[name.parent])
        unread.update(others)
        captions = []
        for sidecar in sidecars:
            if (owner := owners.setdefault(sidecar, name)) != name:
                in_full = name.name + sidecar.suffix
                raise DataError(f"{sidecar} could belong to {owner.name} or {name.name}. Name it in full: {in_full}.")
            captions += sidecar_captions(sidecar)
        records.append(Record(name.as_posix(), images / name, tuple(captions), split_of(name.parts[0])))
    if not owners:
        return []
    every = (file for by_name in texts.values() for files in by_name.values() for file in files)
    if strays := [file.relative_to(folder) for file in every if file not in owners and file not in unread]:
        log(f"{folder}: passed over the text files that have no image ({len(strays)}): {summarize(strays)}.")
    if unread:
        log(f"{folder}: passed over the .caption files of images that have a .txt too ({len(unread)}).")
    return records


def sidecars_of(image: Path, beside: TextFiles) -> tuple[list[Path], list[Path]]:
    """Give the files that hold an image's captions, and those that are passed over as it has a ``.txt`` too."""
    kinds = [
        files
        for suffix in _SIDECAR_SUFFIXES
        if (files := beside.get((folded(image.name), suffix)) or beside.get((folded(image.stem), suffix)))
    ]
    fits = kinds[0] if kinds else []
    in_the_same_case = [file for file in fits if file.stem in (image.name, image.stem)]
    return in_the_same_case or fits, [file for files in kinds[1:] for file in files]


def sidecar_captions(sidecar: Path) -> list[str]:
    return [line.strip() for line in read_text(sidecar).split("\n") if line.strip()]


def text_files(folder: Path) -> TextFiles:
    """List the sidecar files in ``folder`` itself, by their stem and extension in any letter case."""
    found = defaultdict(list)
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() in _SIDECAR_SUFFIXES and file.is_file():
            found[folded(file.stem), file.suffix.lower()].append(file)
    return found


def shard_rows(folder: Path, shards: Sequence[Path], named: Mapping[str, str], with_images: bool) -> Iterator[Row]:
    """Read all shards, each into the split that ``train-00000-of-00002.parquet`` or ``train/0.parquet`` names."""
    if len(subsets := {shard.parent for shard in shards if not split_of(shard.parent.name)}) > 1:
        raise DataError(f"{summarize(sorted(subsets))} each hold Parquet files. Name the one folder that you mean.")
    for shard in shards:
        split = split_of(re.split(r"[-_.]", shard.name)[0])
        if shard.parent != folder:
            split = split or split_of(shard.parent.name)
        for place, cells in parquet_rows(shard, with_images):
            if split and not column_places([name for name, _ in cells], named)["split"]:
                cells.append(("split", split))
            yield Row(f"{shard.relative_to(folder)}, {place}", cells)
