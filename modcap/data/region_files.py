"""Region features that others have extracted: bottom-up TSV, VinVL TSV and folders of ``.npz``."""

import base64
import filecmp
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from modcap.data.names import NameIndex
from modcap.errors import DataError


class StoredRegions(NamedTuple):
    """``features`` is ``(regions, dim)``; ``boxes`` is in pixels of an image of ``size``, width by height."""

    features: np.ndarray
    boxes: np.ndarray | None = None
    scores: np.ndarray | None = None
    size: tuple[float, float] | None = None


class _Place(NamedTuple):
    file: Path
    row: int = 0
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}" if self.row else str(self.file)


class RegionFiles:
    """An index of ``path``, a TSV file or a folder of TSV or ``.npz`` files. Rows are read on demand."""

    def __init__(self, path: Path, dim: int) -> None:
        self.path, self.dim = path, dim
        self.places = NameIndex(self._scan())
        self._owners: dict[_Place, Path] = {}

    def _scan(self) -> Iterator[tuple[str, _Place]]:
        folder = self.path if self.path.is_dir() else self.path.parent
        for file in sorted(folder.rglob("*")) if self.path.is_dir() else [self.path]:
            if file.suffix.lower() == ".npz":
                yield file.relative_to(folder).with_suffix("").as_posix(), _Place(file)
            elif file == self.path or (file.parent == folder and ".tsv" in file.name.lower()):
                yield from _scan_table(file)

    def _place(self, image: Path) -> _Place:
        places = self.places.find(str(image.absolute()), loose=True)
        if not places:
            raise DataError(f"{self.path} has no regions for {image}. An entry's folders, if any, must be the image's.")
        if len(places) > 1:
            raise DataError(f'{places[1]}: the image "{image.name}" already has regions in {places[0]}. Keep one.')
        owner = self._owners.setdefault(places[0], image)
        if owner != image and owner.is_file() and not filecmp.cmp(owner, image, shallow=False):
            raise DataError(f"{places[0]} could belong to {owner} or {image}. Name each entry with its image's folder.")
        return places[0]

    def __getitem__(self, image: Path) -> StoredRegions:
        place = self._place(image)
        try:
            found = _read_row(place, self.dim) if place.row else _read_npz(place.file)
            if found.features.ndim != 2 or found.features.shape[1] != self.dim:
                raise ValueError(f"its features are {found.features.shape}, and the config's dim is {self.dim}")
            if found.boxes is not None and found.boxes.shape != (len(found.features), 4):
                raise ValueError(f"it has {len(found.features)} features, and boxes of {found.boxes.shape}")
            if not all(np.isfinite(values).all() for values in found if values is not None):
                raise ValueError("it holds NaN or infinity")
        except (ValueError, KeyError, TypeError, BadZipFile, EOFError, RecursionError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise DataError(f"{place} ({image.name}) is damaged: {reason}.") from error
        return found


def _scan_table(file: Path) -> Iterator[tuple[str, _Place]]:
    with file.open("rb") as lines:
        offset = 0
        for row, line in enumerate(lines, 1):
            name = line[:4096].partition(b"\t")[0].decode("utf-8-sig", errors="replace").strip()
            if name.startswith(("http://", "https://")):  # It says where the image came from, not where it is kept.
                name = name.rpartition("/")[2]
            if name:
                yield name, _Place(file, row, offset)
            offset += len(line)


def _floats(text: str | bytes, rows: int, *widths: int) -> np.ndarray:
    """Base64 as ``(rows, width)``, for the first of ``widths`` that fits."""
    values = np.frombuffer(base64.b64decode(text, validate=True), np.float32)
    for width in widths:
        if values.size == rows * width:
            return values.reshape(rows, width)
    raise ValueError(f"it has {values.size} values where {rows} x {widths[0]} are expected. Is `dim` right?")


def _vinvl_features(text: str | bytes, count: int, dim: int) -> StoredRegions:
    """Six values may follow each feature: its box's edges, width and height, in fractions of the image."""
    values = _floats(text, count, dim, dim + 6)
    if values.shape[1] == dim:
        return StoredRegions(values)
    return StoredRegions(values[:, :dim], values[:, dim : dim + 4], size=(1, 1))


def _read_row(place: _Place, dim: int) -> StoredRegions:
    with place.file.open("rb") as lines:
        lines.seek(place.offset)
        fields = lines.readline().strip().split(b"\t")
    if len(fields) == 6:
        _, width, height, count, boxes, features = fields
        size = float(width), float(height)
        return StoredRegions(_floats(features, int(count), dim), _floats(boxes, int(count), 4), size=size)
    if len(fields) == 3:
        return _vinvl_features(fields[2], int(fields[1]), dim)
    if len(fields) != 2:
        raise ValueError(f"it has {len(fields)} columns, where bottom-up files have 6 and VinVL's 2 or 3")
    content = json.loads(fields[1])
    if "features" in content:
        return _vinvl_features(content["features"], int(content["num_boxes"]), dim)
    objects = sorted(content["objects"], key=lambda thing: -thing["conf"])
    return StoredRegions(
        np.array([_floats(thing["feature"], 1, dim) for thing in objects]).reshape(-1, dim),
        np.array([thing["rect"] for thing in objects], float).reshape(-1, 4),
        np.array([thing["conf"] for thing in objects], float),
    )


def _read_npz(path: Path) -> StoredRegions:
    with np.load(path, allow_pickle=False) as arrays:
        features, boxes = (
            next((arrays[name] for name in names if name in arrays), None)
            for names in (("features", "feat", "x"), ("boxes", "bbox"))
        )
        if features is None:
            raise ValueError(f'it has no "features", "feat" or "x", only {arrays.files}')
        size = (arrays["image_w"].item(), arrays["image_h"].item()) if "image_w" in arrays else None
    return StoredRegions(features, boxes, size=size)
