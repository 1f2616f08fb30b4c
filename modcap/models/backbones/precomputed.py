"""Regions from files, where no detector is run."""

import threading
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from modcap.data.images import Picture
from modcap.data.region_files import RegionFiles
from modcap.downloads import Resource, local_file
from modcap.errors import DataError
from modcap.models.backbones.base import Backbone
from modcap.registry import BACKBONES
from modcap.structures import Visual
from modcap.utils.files import content_digest

_SCANNING = threading.Lock()  # Images are read in threads, and the files need scanning only once.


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

    def read(self, picture: Picture) -> Tensor:
        """``(max_regions, dim + 6)``: each region's feature, box and score, and 1 if it is real."""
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
