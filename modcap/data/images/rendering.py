"""Renders a sensor's bands and numbers as the 8-bit RGB that backbones know."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

_PERCENTILES = (2, 98)


class Units(NamedTuple):
    """Holds what a file declares of its bands: each stored number stands for ``number * scale + offset``."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @property
    def scale(self) -> float:
        """The first band's scale, without its sign."""
        return abs(self.scales[0])

    def __str__(self) -> str:
        scales, offsets = (",".join(f"{value:g}" for value in dict.fromkeys(values)) for values in self)
        return f"the scale {scales} and the offset {offsets}"


@dataclass(frozen=True)
class Rendering:
    """Says how images are shown to a model. It is saved with the model.

    Attributes:
        bands: The bands to show as red, green and blue, or the one to show as grey, counted from 1.
        stretch: The values shown as black and as white, in images of more than 8 bits.
        scale: The declared scale in whose steps the stretch counts, once a file's declared offset is applied. With
            1, it counts in each file's own steps. With ``None``, it is in the numbers as they are stored.
    """

    bands: Sequence[int] | None = None
    stretch: Sequence[float] | None = None
    scale: float | None = None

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
        if self.scale is not None and not (isinstance(self.scale, int | float) and self.scale > 0):
            raise ValueError(f"scale must be a number above 0, such as 0.0001; not {self.scale}.")

    @property
    def is_in_stored_numbers(self) -> bool:
        """Whether the stretch takes no notice of what a file declares, as its training files' units are unknown."""
        return self.stretch is not None and self.scale is None

    def choose(self, count: int, natural: Sequence[int] | None) -> Sequence[int]:
        """Choose which of ``count`` bands to read. ``natural`` are those that the image names as its colours."""
        if self.bands and max(self.bands) > count:
            wanted = ",".join(map(str, self.bands))
            raise ValueError(f"it has {count} bands, too few for the bands {wanted}. Choose others with --bands")
        if not (chosen := self.bands or natural):
            raise ValueError(f"it has {count} bands. Name those for red, green and blue, as in --bands 4,3,2")
        return chosen

    def convert(self, values: np.ndarray, units: Units) -> np.ndarray:
        """Put a file's stored ``values`` into the numbers of the stretch, by the ``units`` that it declares."""
        if self.is_in_stored_numbers:
            return values
        step = self.scale if self.scale and self.scale != 1 and units.scale != 1 else units.scale
        # Reflectance ends at 1, and an index runs from -1 to 1. No stretch of whole numbers is so narrow.
        if self.stretch and self.stretch[1] - self.stretch[0] <= 2 and step < 1 and values.dtype.kind != "f":
            low, high = (value / step for value in self.stretch)
            raise ValueError(f"it declares {units}, and a stretch counts in its steps. Try --stretch={low:g},{high:g}")
        factors, shifts = (np.float32(np.divide(numbers, step)) for numbers in units)
        if np.all(factors == 1) and not np.any(shifts):
            return values
        with np.errstate(over="ignore"):  # A no-data value is often the lowest float.
            return values * factors + shifts

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """Stretch ``values`` to 8 bits. NaN becomes 0, and a mask is dropped."""
        pixels = np.ma.getdata(values)
        if pixels.dtype == np.uint8:
            return pixels
        low, high = self.stretch or natural_range([values])
        scaled = pixels.astype(np.float32)
        scaled -= low
        with np.errstate(over="ignore"):
            scaled *= 255 / (high - low)
        return np.nan_to_num(scaled, copy=False, posinf=0).clip(0, 255, out=scaled).round().astype(np.uint8)

    def render(self, values: np.ndarray) -> Image.Image:
        """Make an RGB image of the chosen bands, ``(height, width, 1 or 3)``. Empty pixels and NaN become black."""
        pixels = self.to_bytes(values)
        if np.ma.is_masked(values):
            pixels = np.where(empty_pixels(values)[..., None], np.uint8(0), pixels)
        return Image.fromarray(pixels[..., 0]).convert("RGB") if pixels.shape[2] == 1 else Image.fromarray(pixels)


def empty_pixels(values: np.ndarray) -> np.ndarray:
    """Mark the pixels at which every band is masked or NaN: ``(height, width)``."""
    if values.dtype.kind != "f" and not np.ma.is_masked(values):
        return np.zeros(values.shape[:2], bool)
    mask = np.ma.getmaskarray(np.ma.masked_invalid(values) if values.dtype.kind == "f" else values)
    return np.asarray(mask.all(axis=2))


def valid_share(values: np.ndarray) -> float:
    """Give the share of the pixels that are not empty."""
    if values.dtype.kind != "f" and not np.ma.is_masked(values):
        return 1
    return 1 - float(empty_pixels(values).mean())


def natural_range(parts: Iterable[np.ndarray]) -> tuple[float, float]:
    """Give black and white for an ordinary picture's ``parts``. A sensor's numbers have neither, and are refused."""
    low, high, samples = 0.0, 0.0, []
    for valid in map(_valid, parts):
        low, high = valid.min(initial=low), valid.max(initial=high)
        samples.append(_thinned(valid))
    kind, size = samples[0].dtype.kind, samples[0].dtype.itemsize
    if low >= 0 and high <= 255:
        return (0, 1) if kind in "fb" and high <= 1 else (0, 255)
    if kind == "u" and size == 2 and high >= 2**15:
        return 0, 2**16 - 1
    low, high = _percentiles(samples)
    raise ValueError(f"its values need a stretch to 8 bits, and the model has none. Try --stretch={low:.5g},{high:.5g}")


def fitted_stretch(samples: Iterable[np.ndarray]) -> tuple[float, float] | None:
    """Give the 2nd and 98th percentile over all the ``samples`` of more than 8 bits, if there are any."""
    thinned = [_thinned(_valid(values)) for values in samples if values.dtype != np.uint8]
    return _percentiles(thinned) if any(values.size for values in thinned) else None


def _valid(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).compressed()


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[:: max(1, values.size // 20_000) | 1].copy()


def _percentiles(samples: Sequence[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate(samples)
    # The gap between two signed integers can overflow their type.
    low, high = np.percentile(values.astype(float) if values.dtype.kind == "i" else values, _PERCENTILES).tolist()
    return low, high if high > low else low + 1
