"""This backbone reads regions that others have extracted: bottom-up TSV, VinVL TSV and folders of ``.npz``."""

import base64
import filecmp
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from modcap.data.images.picture import Picture
from modcap.data.names import NameIndex
from modcap.downloads.resources import Resource, local_file
from modcap.errors import DataError
from modcap.models.backbones.base import Backbone
from modcap.registry import BACKBONES
from modcap.structures import Visual
from modcap.utils.files import content_digest

_SCANNING = threading.Lock()  # Images are read in threads, and the files need scanning only once.


class StoredRegions(NamedTuple):
    """One image's regions: ``features``, ``(regions, dim)``, and ``boxes`` in pixels of ``size``, width by height."""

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


@BACKBONES.register_module()
class PrecomputedRegions(Backbone):
    """Region features from a bottom-up TSV, a VinVL TSV or a folder of ``.npz``, found by the image's name.

    Args:
        path: A TSV file, or a folder of TSV or ``.npz`` files.
        dim: Length of a feature.
        max_regions: An image's first regions are kept, up to this many.
    """

    def __init__(self, path: str, dim: int = 2048, max_regions: int = 36) -> None:
        super().__init__()
        self.path, self.dim, self.max_regions = Path(path).expanduser().absolute(), dim, max_regions
        self._files: RegionFiles | None = None
        self._digest: str | None = None

    @property
    def files(self) -> RegionFiles:
        with _SCANNING:
            if self._files is None:
                self._files = RegionFiles(self.path, self.dim)
            return self._files

    def downloads(self) -> list[Resource]:
        return [local_file(self.path)]

    def portable_spec(self) -> dict[str, object]:
        return super().portable_spec() | {"path": str(self.path)}

    def identify(self, image: Path) -> str:
        self._digest = self._digest or content_digest(self.path)
        return f"{self._digest} {image.name} {super().identify(image)}"

    def why_no_regions(self) -> str:
        return f"Their entries in {self.path} are all empty. Extract the regions again."

    def read(self, picture: Picture) -> Tensor:
        """Give ``(max_regions, dim + 6)``: each region's feature, box and score, and 1 if it is real."""
        if picture.path is None:
            raise DataError("precomputed regions are found by file name, so the image must be given as a path.")
        features, boxes, scores, size = self.files[picture.path]
        ones = np.ones(len(features))
        boxes = np.zeros((len(features), 4)) if boxes is None else boxes / np.tile(size or picture.rgb.size, 2)
        table = np.column_stack([features, boxes, ones if scores is None else scores, ones])[: self.max_regions]
        return torch.from_numpy(np.pad(table, ((0, self.max_regions - len(table)), (0, 0)))).float()

    def forward(self, pixels: Tensor) -> Visual:
        regions, boxes, scores, real = pixels.split([self.dim, 4, 1, 1], dim=-1)
        return Visual(regions=regions, mask=real[..., 0] > 0, boxes=boxes, scores=scores[..., 0])


def _floats(text: str | bytes, rows: int, *widths: int) -> np.ndarray:
    """Decode base64 as ``(rows, width)``, for the first of ``widths`` that fits."""
    values = np.frombuffer(base64.b64decode(text, validate=True), np.float32)
    for width in widths:
        if values.size == rows * width:
            return values.reshape(rows, width)
    raise ValueError(f"it has {values.size} values where {rows} x {widths[0]} are expected. Is `dim` right?")


def _vinvl_features(text: str | bytes, count: int, dim: int) -> StoredRegions:
    """Decode VinVL's features. Six values may follow each: its box's edges, width and height, as fractions."""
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
        features = next((arrays[name] for name in ("features", "feat", "x") if name in arrays), None)
        boxes = next((arrays[name] for name in ("boxes", "bbox") if name in arrays), None)
        if features is None:
            raise ValueError(f'it has no "features", "feat" or "x", only {arrays.files}')
        size = (arrays["image_w"].item(), arrays["image_h"].item()) if "image_w" in arrays else None
    return StoredRegions(features, boxes, size=size)
