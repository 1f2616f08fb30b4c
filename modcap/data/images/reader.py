"""Defines what all image readers share: the rule for an alpha band, and one range for all of an image's windows.

Transparency is a matter of display, and is blended over a ground. No-data is missing ground, and stays masked.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from modcap.data.images.profiles import Profile
from modcap.data.images.rendering import Rendering, Units, empty_pixels, natural_range
from modcap.data.images.windows import Frame, Window

T = TypeVar("T")

NO_WINDOW = Window(0, 0, 0, 0)  # Reading it checks the bands, and gives their type.
_SURVEY_SIDE, _SURVEY_WINDOWS = 512, 256  # Of a larger image, alpha is measured in a sample of the windows.
_WHITE_GROUND, _DARK_GROUND = 255, 40  # Black is left to no-data.
_LIGHT, _DARK = 204, 76  # A colour is lost on white if its bands are all above the one, and on dark below the other.
_LIGHT_SHARE = 0.25  # A dark theme's chart may have under half of its outline in white axes and labels.
_FULL_SCALES = (255, 65_535)


class Alpha(Enum):
    """Says what an image's alpha band is taken for."""

    UNUSED = auto()  # There is none, or it is shown as a colour.
    TRANSPARENCY = auto()
    MASK = auto()  # Where it is 0, there is no data.
    DATA = auto()  # It is near-infrared or the like, and hides only a blank margin.


@dataclass
class AlphaCounts:
    """Counts the kinds of value in an alpha band, which tell a mask from a sensor's data.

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
        """Whether it is opaque nearly wherever it is not 0. Near-infrared has all the values between."""
        return self.solid > self.partial

    @property
    def opaque(self) -> float:
        """The value that stands for opaque. A file may keep an 8-bit alpha, or 0 and 1, in wider numbers."""
        return next((scale for scale in (1, *_FULL_SCALES) if self.highest <= scale), self.highest)


class Reader(ABC):
    """The base class of readers, which give an open image's bands, whole or a window at a time.

    Attributes:
        pixels: How many it has, known before any is decoded.
        has_further_pages: Whether its file holds further pages or frames, which are not read.
        measurements: What has been measured over the whole image, so that each window need not do it again.
    """

    pixels: int

    def __init__(self) -> None:
        self.has_further_pages = False
        self.measurements: dict[Any, Any] = {}

    @property
    @abstractmethod
    def frame(self) -> Frame:
        """Its size and orientation."""

    @property
    @abstractmethod
    def alpha(self) -> int | None:
        """The number of the band that is marked as alpha, from 1."""

    @property
    def profile(self) -> Profile | None:
        """Its RGB or grey colour profile, unless that is sRGB."""
        return None

    @property
    def is_georeferenced(self) -> bool:
        return False

    @property
    def is_four_band_raster(self) -> bool:
        """Whether it has four bands in a format for sensors, whose writers mark any fourth band as alpha."""
        return False

    @abstractmethod
    def band_count(self) -> int:
        """Count the bands, and decode all to be sure that they can be. 8-bit grey, palette and RGBA count as 3."""

    @abstractmethod
    def _colours(self, rendering: Rendering, window: Window) -> np.ndarray:
        """Read the chosen bands, upright, as ``(height, width, 1 or 3)``, masked where they have no data."""

    @abstractmethod
    def _alpha_band(self, window: Window) -> np.ndarray:
        """Read alpha as it is stored, upright, as ``(height, width)``."""

    def units(self, rendering: Rendering) -> Units | None:
        """Give the scale and offset that the file declares for the chosen bands, if they have more than 8 bits."""
        return None

    def values(self, rendering: Rendering, window: Window | None = None) -> np.ndarray:
        """Read the chosen bands' numbers, masked where nothing shows. A stretch is fitted to these."""
        window = window or self.frame.whole()
        colours, use = self._colours(rendering, window), self.alpha_use(rendering)
        if use is Alpha.UNUSED:
            return colours
        alpha = self._alpha_band(window)
        return _masked(colours, _blank_pixels(colours, alpha) if use is Alpha.DATA else alpha == 0)

    def read(self, rendering: Rendering, window: Window | None = None) -> np.ndarray:
        """Read what ``Rendering.render`` takes: the ``values``, in sRGB, or a transparent picture on its ground."""
        if self.alpha_use(rendering) is not Alpha.TRANSPARENCY:
            values = self.values(rendering, window)
            return self._in_srgb(values, rendering) if self._has_profile(rendering) else values
        window = window or self.frame.whole()
        colours, alpha = self._bytes(rendering, window), self._alpha_band(window)
        if not alpha.size or (alpha.dtype == np.uint8 and alpha.min() == 255):
            return colours
        ground = self._measured(("ground", rendering), lambda: self._ground(rendering))
        blended = _blend(np.ma.getdata(colours), self._opacity(rendering, alpha), ground)
        return _masked(blended, empty_pixels(colours))

    def is_invisible(self, rendering: Rendering, window: Window | None = None) -> bool:
        """Tell whether every pixel is fully transparent."""
        if self.alpha_use(rendering) is not Alpha.TRANSPARENCY:
            return False
        parts = [window] if window else self.frame.strips()
        return not any(self._alpha_band(part).any() for part in parts)

    def alpha_use(self, rendering: Rendering) -> Alpha:
        """Decide, for the whole image, what its alpha band is.

        Raises:
            ValueError: It could be a mask or data, and the two would give different pictures.
        """
        if not self.alpha or self.alpha in (rendering.bands or ()):
            return Alpha.UNUSED
        if not self.is_georeferenced:
            may_be_data = self.is_four_band_raster and rendering.bands
            return Alpha.DATA if may_be_data and not self.alpha_counts(rendering).is_mask else Alpha.TRANSPARENCY
        if not self.is_four_band_raster or (counts := self.alpha_counts(rendering)).is_mask:
            return Alpha.MASK
        if counts.hidden and not rendering.bands:
            raise ValueError(
                "its band 4 is marked as alpha, but looks like data such as near-infrared, and would black out water. "
                "Name the bands to show, as in --bands 1,2,3"
            )
        return Alpha.DATA

    def alpha_counts(self, rendering: Rendering) -> AlphaCounts:
        return self._measured(("alpha", rendering), lambda: _count_alpha(self._survey(self._colours, rendering)))

    def _stretch(self, rendering: Rendering) -> Rendering:
        """Give ``rendering`` with the whole image's natural range, if it has no stretch of its own."""
        if rendering.stretch:
            return rendering
        parts = (self.values(rendering, strip) for strip in self.frame.strips())
        return replace(rendering, stretch=self._measured(("range", rendering), lambda: natural_range(parts)))

    def tile_rendering(self, chosen: Rendering) -> Rendering:
        """Give the rendering for a window that was ``read``. All share one range, so that a dark one stays dark."""
        is_bytes = self.read(chosen, NO_WINDOW).dtype == np.uint8
        return replace(chosen if is_bytes else self._stretch(chosen), bands=None)

    def _bytes(self, rendering: Rendering, window: Window) -> np.ndarray:
        colours = self._colours(rendering, window)
        if self._has_profile(rendering):
            return self._in_srgb(colours, rendering)
        if colours.dtype == np.uint8:
            return colours
        return _masked(self._stretch(rendering).to_bytes(colours), empty_pixels(colours))

    def _has_profile(self, rendering: Rendering) -> bool:
        """Tell whether to apply a colour profile. Bands that the user chose are numbers, and no colours."""
        return self.profile is not None and not rendering.bands

    def _in_srgb(self, colours: np.ndarray, rendering: Rendering) -> np.ndarray:
        assert self.profile
        if colours.dtype == np.uint16 and not rendering.stretch:  # A profile is for the whole range, however dark.
            rendering = replace(rendering, stretch=(0, _FULL_SCALES[-1]))
        elif colours.dtype != np.uint8:
            rendering = self._stretch(rendering)
        if not colours.size:
            return np.zeros((*colours.shape[:2], 3), np.uint8)
        return _masked(np.asarray(self.profile.to_srgb(rendering.render(colours))), empty_pixels(colours))

    def _opacity(self, rendering: Rendering, alpha: np.ndarray) -> np.ndarray:
        opaque = self.alpha_counts(rendering).opaque
        if alpha.dtype == np.uint8:
            return alpha if opaque == 255 else alpha.clip(0, 1) * np.uint8(255)
        return Rendering(stretch=(0, opaque)).to_bytes(alpha)

    def _ground(self, rendering: Rendering) -> int:
        parts = self._survey(self._bytes, rendering)
        return _choose_ground((np.ma.getdata(colours), self._opacity(rendering, alpha)) for colours, alpha in parts)

    def _survey(
        self, colours: Callable[[Rendering, Window], np.ndarray], rendering: Rendering
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the colours and alpha of windows all over the image. They overlap, so no outline falls between two."""
        windows = list(self.frame.windows(_SURVEY_SIDE, overlap=1))
        sample = random.Random(0).sample(windows, min(len(windows), _SURVEY_WINDOWS))
        for window in sorted(sample, key=lambda each: self.frame.stored(each).top):
            with suppress(OSError):  # A damaged block fails only the tile that shows it.
                yield colours(rendering, window), self._alpha_band(window)

    def _measured(self, key: object, measure: Callable[[], T]) -> T:
        if key not in self.measurements:
            self.measurements[key] = measure()
        return self.measurements[key]


def _masked(colours: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    if not hidden.any():
        return colours
    return np.ma.array(colours, mask=np.ma.getmaskarray(colours) | hidden[..., None])


def _count_alpha(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> AlphaCounts:
    """Count alpha values over ``parts``, each its colours ``(height, width, bands)`` and alpha ``(height, width)``."""
    counts = AlphaCounts()
    for colours, alpha in parts:
        visible, blank = alpha > 0, _blank_pixels(colours, alpha)
        solid = _is_full_scale(alpha) | (visible & _dilated(blank))
        counts.highest = max(counts.highest, float(alpha.max(where=visible, initial=0)))
        counts.solid += int(np.count_nonzero(solid))
        counts.partial += int(np.count_nonzero(visible & ~solid))
        counts.hidden += int(np.count_nonzero(~visible & ~blank))
    return counts


def _blank_pixels(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Mark where alpha is 0 over black, white or no-data, as in the margin of a scene: ``(height, width)``."""
    values = np.ma.getdata(colours)
    fills = (values == 0, _is_full_scale(values), np.ma.getmaskarray(colours))
    black, white, no_data = (_across_bands(np.logical_and, fill) for fill in fills)
    return (alpha == 0) & (black | white | no_data)


def _choose_ground(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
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
        on_outline = _dilated(opacity < 255)
        outline += float(opacity[on_outline].sum())
        light_outline += float(opacity[on_outline & light].sum())
        dark_outline += float(opacity[on_outline & dark].sum())
        light_area += float(opacity[light].sum())
        dark_area += float(opacity[dark].sum())
    white_hides_it = light_outline > max(outline * _LIGHT_SHARE, dark_outline) and light_area > dark_area
    return _DARK_GROUND if white_hides_it else _WHITE_GROUND


def _blend(colours: np.ndarray, opacity: np.ndarray, ground: int) -> np.ndarray:
    """Lay ``colours`` over ``ground``. All three are in 8 bits."""
    picture = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
    backdrop = Image.new("L", picture.size, ground).convert(picture.mode)
    backdrop.paste(picture, mask=Image.fromarray(opacity))
    return np.asarray(backdrop).reshape(colours.shape)


def _is_full_scale(values: np.ndarray) -> np.ndarray:
    scales = (1, *_FULL_SCALES) if values.dtype.kind == "f" else _FULL_SCALES
    return reduce(np.logical_or, (values == scale for scale in scales))


def _across_bands(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduce over the bands. NumPy's own reductions are ten times slower along so short an axis."""
    return reduce(combine, np.moveaxis(values, 2, 0))


def _dilated(marked: np.ndarray) -> np.ndarray:
    """Grow the ``marked`` pixels by their four neighbours."""
    padded = np.pad(marked, 1)
    return marked | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
