"""What every reader shares: the one rule for an alpha band, and the range that an image's windows have in common.

Transparency is a matter of display, and is blended over a ground. No-data is missing ground, and stays masked.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from modcap.data.alpha import AlphaCounts, blank_pixels, blend, choose_ground, count_alpha
from modcap.data.rendering import Rendering, Units, empty_pixels, natural_range
from modcap.data.windows import Frame, Window

T = TypeVar("T")

NO_WINDOW = Window(0, 0, 0, 0)  # Reading it checks the bands, and gives their type.
_SURVEY_SIDE, _SURVEY_WINDOWS = 512, 256  # Of a larger image, alpha is measured in a sample of the windows.


class Alpha(Enum):
    """What an image's alpha band is taken for."""

    UNUSED = auto()  # There is none, or it is shown as a colour.
    TRANSPARENCY = auto()
    MASK = auto()  # Where it is 0, there is no data.
    DATA = auto()  # It is near-infrared or the like, and hides only a blank margin.


class Reader(ABC):
    """An open image.

    Attributes:
        pixels: How many it has, known before any is decoded.
        has_further_pages: Whether its file holds further pages or frames, which are not read.
        findings: What has been measured over the whole image, so that each window need not do it again.
    """

    pixels: int

    def __init__(self) -> None:
        self.has_further_pages = False
        self.findings: dict[Any, Any] = {}

    @property
    @abstractmethod
    def frame(self) -> Frame:
        """Its size and orientation."""

    @property
    @abstractmethod
    def alpha(self) -> int | None:
        """The number of the band that is marked as alpha, from 1."""

    @property
    def is_georeferenced(self) -> bool:
        return False

    @property
    def is_four_band_raster(self) -> bool:
        """Whether it has four bands in a format for sensors, whose writers mark any fourth band as alpha."""
        return False

    @abstractmethod
    def band_count(self) -> int:
        """Decode all of it, to be sure that it can be. 8-bit grey, palette and RGBA pictures count as 3 bands."""

    @abstractmethod
    def _colours(self, rendering: Rendering, window: Window) -> np.ndarray:
        """The chosen bands, upright, as ``(height, width, 1 or 3)``. They are masked where they have no data."""

    @abstractmethod
    def _alpha_band(self, window: Window) -> np.ndarray:
        """Alpha as it is stored, upright, as ``(height, width)``."""

    def units(self, rendering: Rendering) -> Units | None:
        """The scale and offset that it declares for the chosen bands, if they have more than 8 bits."""
        return None

    def values(self, rendering: Rendering, window: Window | None = None) -> np.ndarray:
        """The chosen bands' numbers, masked where nothing shows. A stretch is fitted to these."""
        window = window or self.frame.whole()
        colours, use = self._colours(rendering, window), self.alpha_use(rendering)
        if use is Alpha.UNUSED:
            return colours
        alpha = self._alpha_band(window)
        return _masked(colours, blank_pixels(colours, alpha) if use is Alpha.DATA else alpha == 0)

    def read(self, rendering: Rendering, window: Window | None = None) -> np.ndarray:
        """What ``Rendering.render`` takes: the ``values``, or a transparent picture in 8 bits on its ground."""
        if self.alpha_use(rendering) is not Alpha.TRANSPARENCY:
            return self.values(rendering, window)
        window = window or self.frame.whole()
        colours, alpha = self._bytes(rendering, window), self._alpha_band(window)
        if not alpha.size or (alpha.dtype == np.uint8 and alpha.min() == 255):
            return colours
        ground = self._once(("ground", rendering), lambda: self._ground(rendering))
        return _masked(blend(np.ma.getdata(colours), self._opacity(rendering, alpha), ground), empty_pixels(colours))

    def is_invisible(self, rendering: Rendering, window: Window | None = None) -> bool:
        """Whether every pixel is fully transparent."""
        if self.alpha_use(rendering) is not Alpha.TRANSPARENCY:
            return False
        return not any(self._alpha_band(part).any() for part in ([window] if window else self.frame.strips()))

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
        return self._once(("alpha", rendering), lambda: count_alpha(self._survey(self._colours, rendering)))

    def _stretch(self, rendering: Rendering) -> Rendering:
        """``rendering`` with the whole image's natural range, if it has no stretch of its own."""
        if rendering.stretch:
            return rendering
        parts = (self.values(rendering, strip) for strip in self.frame.strips())
        return replace(rendering, stretch=self._once(("range", rendering), lambda: natural_range(parts)))

    def tile_rendering(self, chosen: Rendering) -> Rendering:
        """How to render what ``read`` gives of a window. All share one range, so that a dark one stays dark."""
        is_bytes = self.read(chosen, NO_WINDOW).dtype == np.uint8
        return replace(chosen if is_bytes else self._stretch(chosen), bands=None)

    def _bytes(self, rendering: Rendering, window: Window) -> np.ndarray:
        colours = self._colours(rendering, window)
        if colours.dtype == np.uint8:
            return colours
        return _masked(self._stretch(rendering).to_bytes(colours), empty_pixels(colours))

    def _opacity(self, rendering: Rendering, alpha: np.ndarray) -> np.ndarray:
        opaque = self.alpha_counts(rendering).opaque
        if alpha.dtype == np.uint8:
            return alpha if opaque == 255 else alpha.clip(0, 1) * np.uint8(255)
        return Rendering(stretch=(0, opaque)).to_bytes(alpha)

    def _ground(self, rendering: Rendering) -> int:
        parts = self._survey(self._bytes, rendering)
        return choose_ground((np.ma.getdata(colours), self._opacity(rendering, alpha)) for colours, alpha in parts)

    def _survey(
        self, colours: Callable[[Rendering, Window], np.ndarray], rendering: Rendering
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The colours and alpha of windows all over the image. They overlap, so that no outline falls between two."""
        windows = list(self.frame.windows(_SURVEY_SIDE, overlap=1))
        sample = random.Random(0).sample(windows, min(len(windows), _SURVEY_WINDOWS))
        for window in sorted(sample, key=lambda each: self.frame.stored(each).top):
            with suppress(OSError):  # A damaged block fails only the tile that shows it.
                yield colours(rendering, window), self._alpha_band(window)

    def _once(self, key: object, measure: Callable[[], T]) -> T:
        if key not in self.findings:
            self.findings[key] = measure()
        return self.findings[key]


def _masked(colours: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    if not hidden.any():
        return colours
    return np.ma.array(colours, mask=np.ma.getmaskarray(colours) | hidden[..., None])
