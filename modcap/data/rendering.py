"""From a sensor's bands and numbers to the 8-bit RGB that backbones know."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

_PERCENTILES = (2, 98)


@dataclass(frozen=True)
class Rendering:
    """How images are shown to a model. It is saved with the model.

    Attributes:
        bands: The bands to show as red, green and blue, or the one to show as grey, counted from 1.
        stretch: The values shown as black and as white, in images of more than 8 bits.
    """

    bands: Sequence[int] | None = None
    stretch: Sequence[float] | None = None

    def __post_init__(self) -> None:
        match [self.bands] if isinstance(self.bands, int) else self.bands:
            case None:
                pass
            case [int()] | [int(), int(), int()] as bands if min(bands) >= 1:
                object.__setattr__(self, "bands", tuple(bands))
            case _:
                raise ValueError(f"bands must be three numbers from 1, such as 4,3,2, or one; not {self.bands}.")
        match self.stretch:
            case None:
                pass
            case [int() | float() as low, int() | float() as high] if low < high:
                object.__setattr__(self, "stretch", (low, high))
            case _:
                raise ValueError(f"stretch must be a low and a high value, such as 0,3000; not {self.stretch}.")

    def choose(self, count: int, natural: Sequence[int] | None) -> Sequence[int]:
        """The bands to read of ``count``. ``natural`` are those that the image itself names as its colours."""
        if self.bands and max(self.bands) > count:
            wanted = ",".join(map(str, self.bands))
            raise ValueError(f"it has {count} bands, too few for the bands {wanted}. Choose others with --bands")
        if not (chosen := self.bands or natural):
            raise ValueError(f"it has {count} bands. Name those for red, green and blue, as in --bands 4,3,2")
        return chosen

    def render(self, values: np.ndarray) -> Image.Image:
        """``values`` are the chosen bands, ``(height, width, 1 or 3)``. Masked ones and NaN become black."""
        if values.dtype != np.uint8:
            low, high = self.stretch or _natural_range(values)
            values = np.ma.masked_invalid((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255).round()
        pixels = np.ma.filled(values, 0).astype(np.uint8)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def _natural_range(values: np.ndarray) -> tuple[float, float]:
    """The range of an ordinary picture in these numbers. A sensor's numbers have none."""
    valid = _valid(values)
    low, high = (valid.min(), valid.max()) if valid.size else (0, 0)
    if low >= 0 and high <= 255:
        return 0, 1 if values.dtype.kind in "fb" and high <= 1 else 255
    if values.dtype.kind == "u" and values.dtype.itemsize == 2 and high >= 2**15:
        return 0, 2**16 - 1
    low, high = np.percentile(valid, _PERCENTILES)
    raise ValueError(f"its values need a stretch to 8 bits, and the model has none. Try --stretch={low:.4g},{high:.4g}")


def _valid(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).compressed()


def fitted_stretch(samples: Iterable[np.ndarray]) -> tuple[float, float] | None:
    """The 2nd and 98th percentile over all the ``samples`` of more than 8 bits, if there are any."""
    valid = [_valid(values) for values in samples if values.dtype != np.uint8]
    thinned = [values[:: max(1, values.size // 20_000) | 1] for values in valid if values.size]
    if not thinned:
        return None
    low, high = np.percentile(np.concatenate(thinned), _PERCENTILES).tolist()
    return low, high if high > low else low + 1
