"""GeoTIFFs and other rasters, through rasterio."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modcap.data.rendering import Rendering

_CACHE_BYTES = 256 * 2**20


@contextmanager
def open_raster(path: Path) -> Iterator[Any]:
    try:
        import rasterio
    except ImportError as error:
        raise ValueError('reading it needs rasterio. In modcap\'s folder, run: pip install ".[geo]"') from error
    path.stat()  # GDAL would take the name of a file that is not there for an address.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    # GDAL's own limit is a share of the machine's memory, which a large scene would fill.
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), rasterio.open(path) as raster:
        yield raster


def natural_bands(raster: Any) -> Sequence[int] | None:
    roles = [role.name for role in raster.colorinterp]
    if {"red", "green", "blue"} <= set(roles):
        return [roles.index(colour) + 1 for colour in ("red", "green", "blue")]
    shown = [band for band, role in enumerate(roles, 1) if role != "alpha"]
    return shown if len(shown) in (1, 3) else None


def read_bands(raster: Any, rendering: Rendering, window: Any = None) -> np.ndarray:
    """The chosen bands as ``(height, width, bands)``, masked where the raster has no data."""
    bands = list(rendering.choose(raster.count, natural_bands(raster)))
    values = raster.read(bands, window=window, masked=True).transpose(1, 2, 0)
    if len(bands) == 1 and raster.colorinterp[bands[0] - 1].name == "palette":
        palette = np.array([colour[:3] for _, colour in sorted(raster.colormap(bands[0]).items())], np.uint8)
        return np.ma.array(palette[values.data[..., 0]], mask=np.ma.getmaskarray(values).repeat(3, axis=2))
    return values
