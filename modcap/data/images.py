"""One image reader for training and captioning."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from modcap.errors import DataError

S = TypeVar("S")
T = TypeVar("T")

ImageSource = str | Path | Image.Image | np.ndarray
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 80_000_000


class Picture:
    """An image that is decoded when it is first needed, and once however many backbones look at it."""

    def __init__(self, source: ImageSource) -> None:
        self.source = source
        self.path = Path(source) if isinstance(source, str | Path) else None

    @cached_property
    def rgb(self) -> Image.Image:
        """The upright 8-bit RGB image."""
        try:
            if self.path:
                with Image.open(self.path) as image:
                    return _to_rgb(image)
            return _to_rgb(self.source if isinstance(self.source, Image.Image) else _from_array(self.source))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise DataError(f"{self.path or 'image'}: {getattr(error, 'strerror', None) or reason}.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over {MAX_PIXELS:,} pixels. Cut it into tiles")
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these to 255 and give a white picture.
        raise ValueError(f"its pixels have more than 8 bits (mode {image.mode}). Stretch it to 8 bits first")
    return ImageOps.exif_transpose(image).convert("RGB")


def _from_array(source: object) -> Image.Image:
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or (array.ndim != 2 and array.shape[2:] not in ((3,), (4,))):
        raise ValueError(f"expected an array of (height, width) or (height, width, 3 or 4), not {array.shape}")
    top = 1 if array.dtype.kind == "f" else 255
    if not (array.min() >= 0 and array.max() <= top):
        raise ValueError(f"{array.dtype} pixels must lie between 0 and {top}")
    return Image.fromarray(array if array.dtype == np.uint8 else np.rint(array * (255 / top)).astype(np.uint8))


def find_images(path: Path) -> list[Path]:
    """``path`` itself, or the images anywhere inside it, hidden files aside."""
    if not path.is_dir():
        return [path]
    found = sorted(f for f in path.rglob("*") if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))
    if not found:
        raise DataError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return found


def read_ahead(read: Callable[[S], T], items: Sequence[S], batch_size: int) -> Iterator[list[T]]:
    """Batches of ``read(item)``. Threads prepare the next batch while the caller works on this one."""
    with ThreadPoolExecutor() as pool:
        pending = pool.map(read, items[:batch_size])
        for start in range(batch_size, len(items) + batch_size, batch_size):
            batch = list(pending)
            pending = pool.map(read, items[start : start + batch_size])
            yield batch
