"""The image files that predictions are about."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from modcap.data.names import find_files, name_in, name_parts
from modcap.data.records import Record
from modcap.data.rendering import Rendering
from modcap.errors import DataError, some
from modcap.metrics.ids import image_name


class Images(NamedTuple):
    """One file for each prediction, with how the files are shown and where they are embedded."""

    files: Sequence[Path]
    rendering: Rendering = Rendering()
    device: str | None = None
    precision: str = "fp32"


def with_paths_in(folder: Path, records: Sequence[Record], start: Path) -> list[Record]:
    """Rename each record's image to its path in ``folder``, where it has just one file there and shares it with none.

    Args:
        start: The folder that the records' names start from.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is no folder. Name the folder that holds the images.")
    names = [_name_in(folder, image_name(record), start) for record in records]
    files = {name: found[0] for name, found in find_files(names, folder, loose=True).items() if len(found) == 1}
    claims = Counter(files.values())
    paths = {name: name_in(folder, file) for name, file in files.items() if claims[file] == 1}
    return [record._replace(image=paths.get(name, record.image)) for record, name in zip(records, names, strict=True)]


def _name_in(folder: Path, name: str, start: Path) -> str:
    """A name that leads from ``start`` to a file in ``folder`` means that file, whatever namesakes it has."""
    if os.path.isfile(folder / name) or not os.path.isfile(start / name):  # noqa: PTH113 - Path.is_file can raise.
        return name
    file, inside = (start / name).parent.resolve() / Path(name).name, folder.resolve()
    return file.relative_to(inside).as_posix() if file.is_relative_to(inside) else name


def image_files(predicted: Sequence[str], records: Sequence[Record], folder: Path) -> list[Path]:
    """Find each record's file in ``folder``. ``predicted`` has the predictions' names, which may have more folders."""
    names = []
    for key, record in zip(predicted, records, strict=True):
        own = image_name(record)
        says_more = key != str(record.id) and len(name_parts(key)) > len(name_parts(own))
        names.append(key if says_more else own)
    meant = find_files(names, folder, loose=True)
    claims = Counter(found[0] for found in meant.values() if len(found) == 1)
    problems = {
        "no image for": [name for name, found in meant.items() if not found],
        "could mean several images": [
            f"{name} ({some([name_in(folder, file).as_posix() for file in found], 3, ' or ')})"
            for name, found in meant.items()
            if len(found) > 1
        ],
        "share one image": [name for name, found in meant.items() if len(found) == 1 and claims[found[0]] > 1],
    }
    if lines := [f"- {problem}: {some(found)}" for problem, found in problems.items() if found]:
        raise DataError("\n".join([f"{folder} does not match:", *lines, "Name each image by its path in that folder."]))
    return [meant[name][0] for name in names]
