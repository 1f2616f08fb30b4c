"""Finds the file that a name means: the one whose path ends as the name does, or the reverse.

A folder that differs rules a file out. Datasets, predictions and precomputed regions all ask here.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from modcap.data.images.picture import SUFFIXES, find_images
from modcap.data.records import folded

T = TypeVar("T")
Parts = tuple[str, ...]  # A name's folders, and then its file name.

# A name with no extension means one of these before any other kind, such as the photo.psd beside photo.jpg.
_USUAL_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")


def name_parts(name: str) -> Parts:
    """Split a name at either slash. What a leading ``..`` or a Label Studio address stands for is left out."""
    path = posixpath.normpath(name.strip().replace("\\", "/").rpartition("/local-files/?d=")[2])
    return tuple(part for part in path.split("/") if part not in ("", ".", ".."))


def name_in(folder: Path, image: Path) -> Path:
    """Take ``folder`` off the front of ``image``, which gives the name that an annotation file has for it."""
    return image.relative_to(folder) if image.is_relative_to(folder) else image


def has_image_suffix(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in SUFFIXES


def _as_written(parts: Parts) -> Parts:
    """Keep a name as it is, but drop a Label Studio upload's folders, which are the server's and not the user's."""
    return parts[-1:] if _UPLOAD.search("/".join(parts)) else parts


def _less_extension(parts: Parts) -> Parts:
    *folders, file = _as_written(parts)
    return (*folders, posixpath.splitext(file)[0])


def _less_image_extensions(parts: Parts) -> Parts:
    *folders, file = _as_written(parts)
    while has_image_suffix(file):
        file = posixpath.splitext(file)[0]
    return (*folders, file)


def _as_number(parts: Parts) -> Parts:
    """Reduce ``COCO_val2014_000000391895.jpg`` and ``000000391895.jpg`` to ``391895``."""
    *folders, file = _less_image_extensions(parts)
    number = re.fullmatch(r"(?:coco_[a-z]+\d+_)?0*(\d+)", file, re.IGNORECASE)
    return (*folders, number[1]) if number else ()


def _as_uploaded(parts: Parts) -> Parts:
    """Clean a name as Label Studio does on upload: ``my roof (2).jpg`` becomes ``my_roof_2.jpg``."""
    return (re.sub(r"[^-\w.]", "", parts[-1].replace(" ", "_")),)


def _upload_name(parts: Parts) -> Parts:
    """Reduce Label Studio's ``/data/upload/3/1a2b3c4d-roof.jpg`` to ``roof.jpg``."""
    upload = _UPLOAD.search("/".join(parts))
    return (upload[1],) if upload else ()


class _Spelling(NamedTuple):
    """Says how to rewrite the known names and the wanted one to compare them. A name that becomes empty fits none."""

    known: Callable[[Parts], Parts]
    wanted: Callable[[Parts], Parts]


# These are tried in order.
_SPELLINGS = (
    _Spelling(_as_written, _as_written),
    _Spelling(_less_extension, _as_written),
    _Spelling(_as_uploaded, _upload_name),
    _Spelling(_upload_name, _as_uploaded),
)
_LOOSE_SPELLINGS = (_Spelling(_less_image_extensions, _less_image_extensions), _Spelling(_as_number, _as_number))


class _PathTable(Generic[T]):
    """Looks values up by their paths, or by any ending of those."""

    def __init__(self, items: Iterable[tuple[Parts, T]]) -> None:
        self.by_path: dict[Parts, list[T]] = defaultdict(list)
        self.by_ending: dict[Parts, list[T]] = defaultdict(list)
        self.folders: set[Parts] = set()
        for parts, value in items:
            if parts:
                self.by_path[parts].append(value)
            for cut in range(1, len(parts)):
                self.by_ending[parts[cut:]].append(value)
                self.folders.add(parts[:cut])

    def find(self, parts: Parts) -> Sequence[T]:
        """Return the values whose paths share the longest ending with ``parts``, and differ in no folder."""
        if found := self.by_path.get(parts) or self.by_ending.get(parts):
            return found
        for cut in range(len(parts)):
            ending = parts[cut:]
            if ending in self.by_path:
                return self.by_path[ending]
            if ending[:-1] in self.folders:  # The folder is known and lacks the file, so one above it is a namesake.
                break
        return ()


class NameIndex(Generic[T]):
    """Finds values by the names of their files, in a time that does not grow with their number.

    A name may differ in letter case, lack its extension or leading folders, or be that of a Label Studio upload.
    """

    def __init__(self, items: Iterable[tuple[str, T]]) -> None:
        self._items = [(parts, value) for name, value in items if (parts := name_parts(name))]
        self._tables: dict[tuple[_Spelling, bool], _PathTable[T]] = {}

    def find(self, name: str, loose: bool = False) -> Sequence[T]:
        """Return all that ``name`` could mean: one if all is well.

        Args:
            loose: Failing all else, take a file with another extension, or with the same number as COCO pads it.
        """
        if not (parts := name_parts(name)):
            return ()
        any_case = tuple(map(folded, parts))
        spellings = _SPELLINGS + _LOOSE_SPELLINGS if loose else _SPELLINGS
        for spelling in spellings:
            if not (wanted := spelling.wanted(any_case)):
                continue
            found = self._table(spelling, fold=True).find(wanted)
            if len(found) > 1:  # Letter case may tell them apart.
                return self._table(spelling, fold=False).find(spelling.wanted(parts)) or found
            if found:
                return found
        return ()

    def _table(self, spelling: _Spelling, fold: bool) -> _PathTable[T]:
        """Build each table when it is first needed, as most names are found in the first."""
        if (spelling, fold) not in self._tables:
            items = ((tuple(map(folded, parts)) if fold else parts, value) for parts, value in self._items)
            self._tables[spelling, fold] = _PathTable((spelling.known(parts), value) for parts, value in items)
        return self._tables[spelling, fold]


def find_files(names: Iterable[str], folder: Path, loose: bool = False) -> dict[str, Sequence[Path]]:
    """Give each name the images in ``folder`` that it could mean. ``loose`` is as in ``NameIndex.find``."""
    names = list(names)
    files = {file.relative_to(folder).as_posix(): file for file in find_images(folder) if file != folder}
    # If some names hold the folder's own, a name with another in its place is of another folder.
    own_name = Path(os.path.abspath(folder)).name  # noqa: PTH100 - Path.resolve would follow a link.
    index = NameIndex((f"{own_name}/{name}", file) for name, file in files.items())
    if not any(own_name in name_parts(name)[:-1] and index.find(name, loose) for name in names if name not in files):
        index = NameIndex(files.items())
    found: dict[str, Sequence[Path]] = {}
    for name in names:
        fits = [files[name]] if name in files else index.find(name, loose)
        found[name] = [file for file in fits if file.suffix.lower() in _USUAL_SUFFIXES] or fits
    return found
