"""Reads GeoTIFFs and other rasters through rasterio."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.images.profiles import Profile, read_profile
from modcap.data.images.reader import Reader
from modcap.data.images.rendering import Rendering, Units
from modcap.data.images.windows import Frame, Window
from modcap.errors import require

_LEAST_CACHE_BYTES, _CACHE_BYTES = 32 * 2**20, 256 * 2**20


@contextmanager
def open_raster(file: Path | io.BytesIO, driver: str | None = None) -> Iterator[Any]:
    require("geo", "reading it")
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    # GDAL would take a relative name such as "s3:x.tif" for an address, and cannot take one that is not UTF-8.
    if isinstance(file, Path):
        file = file.absolute()
        if any("\ud800" <= letter <= "\udfff" for letter in str(file)):
            raise ValueError("rasterio cannot open a file whose path is not UTF-8. Rename it")
    # GDAL's own limit is a share of the machine's memory, which a large scene would fill.
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), rasterio.open(file, driver=driver) as raster:
        yield raster


class RasterReader(Reader):
    """Reads an image that rasterio has opened. Only the window that is asked for is decoded."""

    def __init__(self, raster: Any, orientation: int = 1) -> None:
        if not raster.count or "complex" in raster.dtypes[0]:
            raise ValueError("it has no bands of real numbers to show")
        super().__init__()
        self._raster, self._roles = raster, [role.name for role in raster.colorinterp]
        self._frame = Frame(raster.width, raster.height, orientation)
        self.pixels = raster.width * raster.height
        self.has_further_pages = len(raster.subdatasets) > 1  # GDAL counts neither overviews nor masks among them.

    @property
    def frame(self) -> Frame:
        return self._frame

    @property
    def alpha(self) -> int | None:
        return self._roles.index("alpha") + 1 if "alpha" in self._roles else None

    @cached_property
    def profile(self) -> Profile | None:
        profile = read_profile(base64.b64decode(self._raster.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE", "")))
        is_coloured = "red" in self._roles or "palette" in self._roles
        return profile if profile and profile.mode == ("RGB" if is_coloured else "L") else None

    @property
    def is_georeferenced(self) -> bool:
        raster = self._raster
        return bool(raster.crs or not raster.transform.is_identity or raster.gcps[0] or raster.rpcs)

    @property
    def is_four_band_raster(self) -> bool:
        return self._raster.count == self.alpha == 4 and (self._raster.driver != "PNG" or self.is_georeferenced)

    def band_count(self) -> int:
        for strip in self.frame.strips():
            for band in self._raster.indexes:
                self._raster.read(band, window=self._ranges(strip))
        colours = self._raster.count - 1 if self.alpha else self._raster.count
        if self._raster.dtypes[0] == "uint8" and self._natural_bands() and colours <= 3:
            return 3
        return self._raster.count

    def units(self, rendering: Rendering) -> Units | None:
        bands = self._bands(rendering)
        if self._raster.dtypes[0] == "uint8" or self._roles[bands[0] - 1] == "palette":
            return None
        scales = tuple(self._raster.scales[band - 1] for band in bands)
        offsets = tuple(self._raster.offsets[band - 1] for band in bands)
        is_usable = all(scales) and all(map(math.isfinite, scales + offsets))
        return Units(scales, offsets) if is_usable and (set(scales) != {1} or any(offsets)) else None

    def _colours(self, rendering: Rendering, window: Window) -> np.ndarray:
        bands, ranges = self._bands(rendering), self._ranges(window)
        with self._cache_for(window):
            values = self._raster.read(bands, window=ranges).transpose(1, 2, 0)
        mask = self._no_data(bands, ranges)
        # A no-data value such as 0 or 255 is also a real one, so the bands that are not shown have their say.
        others = [band for band in self._raster.indexes if band not in [*bands, self.alpha]]
        if others and values.dtype.kind == "u" and mask.any():
            mask &= self._no_data(others, ranges).all(axis=2, keepdims=True)
        if len(bands) == 1 and self._roles[bands[0] - 1] == "palette":
            palette = np.array([colour for _, colour in sorted(self._raster.colormap(bands[0]).items())], np.uint8)
            colours = palette[values[..., 0]]
            values, mask = colours[..., :3], (mask | (colours[..., 3:] == 0)).repeat(3, axis=2)
        if units := self.units(rendering):
            values = rendering.convert(values, units)
        return self.frame.upright(np.ma.array(values, mask=mask))

    def _cache_for(self, window: Window) -> AbstractContextManager[Any]:
        """Limit GDAL's cache to the rows of blocks that a tile shares with its neighbours."""
        import rasterio

        raster, (_, _, width, height) = self._raster, self.frame.stored(window)
        if not 0 < width < raster.width:
            return nullcontext()
        block_height, block_width = raster.block_shapes[0]
        is_striped = block_width >= raster.width  # Then the next tile needs every block that this one does.
        rows = 2 * block_height + (height if is_striped else 0)
        needed = rows * raster.width * sum(np.dtype(kind).itemsize for kind in raster.dtypes)
        return rasterio.Env(GDAL_CACHEMAX=min(_CACHE_BYTES, max(_LEAST_CACHE_BYTES, needed)))

    def _alpha_band(self, window: Window) -> np.ndarray:
        return self.frame.upright(self._raster.read(self.alpha, window=self._ranges(window)))

    def _ranges(self, window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
        """Give the file's rows and columns for a window of the upright image."""
        left, top, width, height = self.frame.stored(window)
        return (top, top + height), (left, left + width)

    def _bands(self, rendering: Rendering) -> list[int]:
        return list(rendering.choose(self._raster.count, self._natural_bands()))

    def _natural_bands(self) -> Sequence[int] | None:
        if {"red", "green", "blue"} <= set(self._roles):
            return [self._roles.index(colour) + 1 for colour in ("red", "green", "blue")]
        shown = [band for band, role in enumerate(self._roles, 1) if role != "alpha"]
        return shown if len(shown) in (1, 3) else None

    def _no_data(self, bands: list[int], ranges: Any) -> np.ndarray:
        """Mark the no-data value and the file's mask, ``(height, width, bands)``. Alpha is left to the caller."""
        from rasterio.enums import MaskFlags

        mask = self._raster.read_masks(bands, window=ranges) == 0
        mask[[MaskFlags.alpha in self._raster.mask_flag_enums[band - 1] for band in bands]] = False
        return mask.transpose(1, 2, 0)
