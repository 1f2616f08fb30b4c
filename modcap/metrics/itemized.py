"""Keeps each image's own scores beside those of its split."""

from collections.abc import Mapping, Sequence

import numpy as np


class Itemized(dict[str, float]):
    """A split's scores, with each image's in ``by_image``. They are the means, unless ``totals`` differ."""

    def __init__(
        self, by_image: Mapping[str, Sequence[float] | np.ndarray], totals: Mapping[str, float] | None = None
    ) -> None:
        self.by_image = {name: np.asarray(values, float) for name, values in by_image.items()}
        super().__init__(totals or {name: float(values.mean()) for name, values in self.by_image.items()})
