"""An outlier is an image that is far from the nearest of a model's training images (Sun et al. 2022)."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.models.layers import masked_mean
from modcap.structures import Visual

OUTLIERS_FILE = "familiar.safetensors"
MAX_IMAGES = 2000  # Of a larger training split, this many are kept, evenly spaced.
_FALSE_ALARMS = 0.01


def summaries(visual: Visual) -> Tensor:
    """Give one unit vector for each image, ``(images, dim)``: the mean of its grid, or else of its regions."""
    mask = visual.mask if visual.grid is None else None
    return F.normalize(masked_mean(visual.leading.float(), mask), dim=-1).cpu()


class OutlierDetector(NamedTuple):
    """The training images' ``summaries``, and how near to one of them a familiar image comes.

    Attributes:
        known: ``(training images, dim)``.
        least_cosine: 99 in 100 training and validation images have at least this cosine with another training image.
    """

    known: Tensor
    least_cosine: Tensor

    @classmethod
    def fit(cls, training: Tensor, validation: Tensor) -> "OutlierDetector":
        known = training.half().float()  # As they are stored.
        # A training image's copies are no evidence of how far a new image may lie.
        among_known = known @ known.T
        nearest = [among_known.where(among_known < 1 - 1e-3, -1).amax(dim=1), (validation @ known.T).amax(dim=1)]
        cosines = torch.cat(nearest)
        return cls(known, cosines[cosines > -1].quantile(_FALSE_ALARMS, interpolation="lower") - 1e-3)

    def unfamiliar(self, visual: Visual) -> list[bool]:
        """Tell for each image whether it is an outlier."""
        with torch.autocast("cpu", enabled=False):
            return ((summaries(visual) @ self.known.T).amax(dim=1) < self.least_cosine).tolist()

    def save(self, folder: Path) -> None:
        tensors = {"known": self.known.half(), "least_cosine": self.least_cosine}
        (folder / OUTLIERS_FILE).write_bytes(safetensors.torch.save(tensors))

    @classmethod
    def load(cls, folder: Path) -> "OutlierDetector":
        tensors = safetensors.torch.load_file(folder / OUTLIERS_FILE)
        return cls(tensors["known"].float(), tensors["least_cosine"])
