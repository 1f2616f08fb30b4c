"""Measuring an alpha band: whether it is a mask or a sensor's data, and which ground shows a transparent picture."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL import Image

WHITE_GROUND, DARK_GROUND = 255, 40  # Black is left to no-data.
_LIGHT, _DARK = 204, 76  # A colour is lost on white if its bands are all above the one, and on dark below the other.
_LIGHT_SHARE = 0.25  # A dark theme's chart may have under half of its outline in white axes and labels.
_FULL_SCALES = (255, 65_535)


@dataclass
class AlphaCounts:
    """What an alpha band holds.

    Attributes:
        highest: Its highest value.
        solid: How many pixels are opaque, or lie on the soft edge of a blank area.
        partial: How many others are above 0.
        hidden: How many are 0 over a colour, where a blank area would have black or white.
    """

    highest: float = 0
    solid: int = 0
    partial: int = 0
    hidden: int = 0

    @property
    def is_mask(self) -> bool:
        """A mask is opaque nearly wherever it is not 0. Near-infrared has all the values between."""
        return self.solid > self.partial

    @property
    def opaque(self) -> float:
        """The value that stands for opaque. A file may keep an 8-bit alpha, or 0 and 1, in wider numbers."""
        return next((scale for scale in (1, *_FULL_SCALES) if self.highest <= scale), self.highest)


def count_alpha(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> AlphaCounts:
    """Count over an image's ``parts``, each its colours ``(height, width, bands)`` and alpha ``(height, width)``."""
    counts = AlphaCounts()
    for colours, alpha in parts:
        visible, blank = alpha > 0, blank_pixels(colours, alpha)
        solid = _is_full_scale(alpha) | (visible & _beside(blank))
        counts.highest = max(counts.highest, float(alpha.max(where=visible, initial=0)))
        counts.solid += int(np.count_nonzero(solid))
        counts.partial += int(np.count_nonzero(visible & ~solid))
        counts.hidden += int(np.count_nonzero(~visible & ~blank))
    return counts


def blank_pixels(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """``(height, width)``: true where alpha is 0 over black, white or no-data, as in the margin of a scene."""
    values = np.ma.getdata(colours)
    fills = (values == 0, _is_full_scale(values), np.ma.getmaskarray(colours))
    black, white, no_data = (_across_bands(np.logical_and, fill) for fill in fills)
    return (alpha == 0) & (black | white | no_data)


def choose_ground(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """Choose the grey behind a transparent picture, from its parts' colours and opacity in 8 bits.

    It is white unless much of the picture's outline is light, which white would hide. A white shape with a dark
    outline shows on white. So does a dark one with a light fringe, which is why the areas count too.
    """
    outline = light_outline = dark_outline = light_area = dark_area = 0.0
    for colours, opacity in parts:
        if not opacity.any():
            continue
        light = _across_bands(np.minimum, colours) >= _LIGHT
        dark = _across_bands(np.maximum, colours) <= _DARK
        on_outline = _beside(opacity < 255)
        outline += float(opacity[on_outline].sum())
        light_outline += float(opacity[on_outline & light].sum())
        dark_outline += float(opacity[on_outline & dark].sum())
        light_area += float(opacity[light].sum())
        dark_area += float(opacity[dark].sum())
    white_hides_it = light_outline > max(outline * _LIGHT_SHARE, dark_outline) and light_area > dark_area
    return DARK_GROUND if white_hides_it else WHITE_GROUND


def blend(colours: np.ndarray, opacity: np.ndarray, ground: int) -> np.ndarray:
    """Lay ``colours`` over ``ground``. All three are in 8 bits."""
    picture = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
    backdrop = Image.new("L", picture.size, ground).convert(picture.mode)
    backdrop.paste(picture, mask=Image.fromarray(opacity))
    return np.asarray(backdrop).reshape(colours.shape)


def _is_full_scale(values: np.ndarray) -> np.ndarray:
    scales = (1, *_FULL_SCALES) if values.dtype.kind == "f" else _FULL_SCALES
    return reduce(np.logical_or, (values == scale for scale in scales))


def _across_bands(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    """NumPy's own reductions are ten times slower along so short an axis."""
    return reduce(combine, np.moveaxis(values, 2, 0))


def _beside(marked: np.ndarray) -> np.ndarray:
    """The ``marked`` pixels and their four neighbours."""
    padded = np.pad(marked, 1)
    return marked | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
