"""Finds image files, and decodes and renders them when training or captioning needs them."""

import math
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, Union

import numpy as np
from PIL import Image

from modcap.data.images import formats
from modcap.data.images.formats import MAX_PIXELS, PIXEL_LIMIT, REDUCTION, TOO_LARGE, open_image
from modcap.data.images.raw import RAW_SUFFIXES, raw_pairs
from modcap.data.images.reader import Alpha, Reader
from modcap.data.images.rendering import Rendering, valid_share
from modcap.errors import DataError, MissingExtraError, ModcapError

if TYPE_CHECKING:
    from torch import Tensor

S = TypeVar("S")
T = TypeVar("T")

ImageSource = Union[str, Path, bytes, Image.Image, np.ndarray, "Tensor"]
# Raise it when a fix makes the same files give other pictures or features. That outdates the whole cache.
DATA_REVISION = 3
SUFFIXES = formats.PILLOW_SUFFIXES | formats.HEIF_SUFFIXES | formats.RASTER_SUFFIXES | RAW_SUFFIXES
PAIRED_RAW = "RAW with a JPEG of the same name"
FIGURE_SUFFIX = ".attention.png"
FURTHER_PAGES = "has further pages or frames. Only the first is read."
TRANSLUCENT = "is mostly translucent. If its band 4 is data such as near-infrared, give --bands 1,2,3."
# Where systems, NAS boxes and photo programs keep thumbnails, old versions and deleted files. In lower case.
_SYSTEM_FOLDERS = {
    *("$recycle.bin", "recycler", "system volume information", "__macosx", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "~snapshot"),
}
_SYSTEM_FOLDER_SUFFIXES = (".lrdata", ".lrcat-data")


class PixelBudget:
    """Lets threads decode side by side, for as long as their images together have at most ``pixels``."""

    def __init__(self, pixels: int) -> None:
        self._pixels = pixels
        self.reset()

    def reset(self) -> None:
        self._free, self._changed = self._pixels, threading.Condition()

    @contextmanager
    def reserve(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._pixels)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify_all()


_DECODING = PixelBudget(100_000_000)
if hasattr(os, "register_at_fork"):  # A data loader's worker has none of the threads that would give pixels back.
    os.register_at_fork(after_in_child=_DECODING.reset)


class Picture:
    """An image that is decoded when it is first needed, and once however many backbones look at it.

    Attributes:
        pixels: How many pixels its source has, once ``rgb`` has been read.
        valid_share: The share of them that have data, likewise. It is 0 if all are transparent.
        notes: What a user should know of how it was read, likewise.
    """

    def __init__(self, source: ImageSource, rendering: Rendering | None = None) -> None:
        self.source, self.rendering = source, rendering or Rendering()
        self.path = Path(source) if isinstance(source, str | Path) else None
        self.pixels, self.valid_share = 0, 1.0
        self.notes: list[str] = []
        self._rgb: Image.Image | None = None

    @property
    def rgb(self) -> Image.Image:
        """The upright 8-bit RGB image. One of over 64 million pixels is scaled down."""
        if self._rgb is None:  # On Python 3.11, cached_property would let only one picture decode at a time.
            with self._open() as reader:
                render = _reduced if _needs_reducing(reader) else _full_size
                rgb, share = render(reader, self.rendering)
                self.pixels, self.notes = reader.pixels, reading_notes(reader, self.rendering)
                self.valid_share = 0 if reader.is_invisible(self.rendering) else share
                self._rgb = rgb
        return self._rgb

    def values(self) -> np.ndarray:
        """Read the chosen bands in the stretch's numbers, ``(height, width, 1 or 3)``. A large image is sampled."""
        with self._open() as reader:
            if not _needs_reducing(reader):
                return reader.values(self.rendering)
            strips = (reader.values(self.rendering, strip) for strip in reader.frame.strips(REDUCTION))
            samples = [strip[::REDUCTION, ::REDUCTION].copy() for strip in strips]
            return np.ma.concatenate([sample.reshape(-1, 1, sample.shape[2]) for sample in samples])

    def band_count(self) -> int:
        """Count the bands, and decode all to be sure that they can be. Grey, palette and RGBA pictures count as 3."""
        with self._open() as reader:
            return reader.band_count()

    @contextmanager
    def _open(self) -> Iterator[Reader]:
        with named_errors(self.path), open_image(self.path or self.source, whole=True) as reader:
            if reader.pixels > PIXEL_LIMIT and not isinstance(reader, formats.ArrayReader):
                raise ValueError(TOO_LARGE)
            with _DECODING.reserve(reader.pixels):
                yield reader


def reading_notes(reader: Reader, rendering: Rendering) -> list[str]:
    """Say what a user should know of how an image is read. Each note follows the image's name."""
    notes = [FURTHER_PAGES] if reader.has_further_pages else []
    units = reader.units(rendering)
    if units and any(units.offsets) and rendering.is_in_stored_numbers:
        notes.append(
            f"declares {units}, but the model's stretch is in stored numbers. That is right for files like its "
            "training files. For others give --stretch, which applies each file's offset."
        )
    elif units and any(units.offsets) and rendering.scale == 1:
        notes.append(f"declares {units}. The offset is applied before the stretch.")
    if is_translucent_raster(reader, rendering):
        notes.append(TRANSLUCENT)
    return notes


def is_translucent_raster(reader: Reader, rendering: Rendering) -> bool:
    """Tell whether an image's transparency could be a sensor's band, in a file that has lost its georeferencing."""
    if not reader.is_four_band_raster or reader.alpha_use(rendering) is not Alpha.TRANSPARENCY:
        return False
    counts = reader.alpha_counts(rendering)
    return counts.partial > counts.solid


def resize_longest(
    image: Image.Image, side: int, resampling: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Resize so that the longer side is ``side``, in the same shape. ``ImageOps.contain`` fails on a thin strip."""
    width, height = (max(1, round(length / max(image.size) * side)) for length in image.size)
    return image.resize((width, height), resampling)


def is_one_image(images: object) -> bool:
    """Tell whether ``images`` is one image, and not several. An array or a tensor with four axes holds several."""
    return isinstance(images, str | Path | bytes | Image.Image) or getattr(images, "ndim", 4) < 4


@contextmanager
def named_errors(name: Path | str | None) -> Iterator[None]:
    """Turn what a decoder raises into a message about the image. On a damaged file, that can be any exception."""
    try:
        yield
    except MissingExtraError as error:  # Only this file fails, and a job goes on with the others.
        raise DataError(f"{name or 'image'}: {error}") from error
    except ModcapError:
        raise
    except Exception as error:
        plain = {
            Image.UnidentifiedImageError: "not an image",
            Image.DecompressionBombError: TOO_LARGE,
            MemoryError: "there is too little memory to read it",
        }
        # rasterio says only "see previous exception".
        source = error.__cause__ if type(error).__name__ == "RasterioIOError" and error.__cause__ else error
        message = getattr(error, "strerror", None) or str(source).rstrip(".\n") or repr(error)
        reason = plain.get(type(error), message)
        raise DataError(f"{name or 'image'}: {reason}.") from error


def find_images(path: Path) -> list[Path]:
    """List the images anywhere inside a folder. A file is given back as it is."""
    return list(walk_images(path, Counter())) if path.is_dir() else [path]


def walk_images(root: Path, passed_over: Counter[str]) -> Iterator[Path]:
    """Yield the images under ``root`` in order, hidden files aside. ``passed_over`` counts the rest by kind.

    Hidden and system folders are not searched, unless ``root`` is one or lies in one. A RAW file and its JPEG are one
    photograph, which is given as the JPEG.
    Links to folders are followed, unless they lead to what is searched anyway. A folder that cannot be listed is
    given as if it were an image, so that it fails by name.
    """
    searched = [root.resolve()]

    def walk(folder: Path) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            yield folder
            return
        paths = [folder / entry.name for entry in entries]
        paired = raw_pairs(paths)
        for entry, path in zip(entries, paths, strict=True):
            is_link = entry.is_symlink() and os.path.isdir(entry)  # noqa: PTH112 - Path.is_dir can raise.
            is_folder = is_link or entry.is_dir(follow_symlinks=False)
            if is_folder and _is_system_folder(path):
                passed_over["hidden or system folders"] += 1
            elif is_link:
                real = path.resolve()
                if any(map(real.is_relative_to, searched)) or searched[0].is_relative_to(real):
                    passed_over["links back to a searched folder"] += 1
                else:
                    searched.append(real)
                    yield from walk(path)
            elif is_folder:
                yield from walk(path)
            elif entry.name.startswith("."):
                continue
            elif entry.name.endswith(FIGURE_SUFFIX):
                passed_over["attention figures"] += 1
            elif path in paired:
                passed_over[PAIRED_RAW] += 1
            elif path.suffix.lower() in SUFFIXES:
                yield path
            else:
                passed_over[path.suffix.lower() or "with no extension"] += 1

    return walk(root)


def read_ahead(read: Callable[[S], T], items: Iterable[S], batch_size: int) -> Iterator[list[T]]:
    """Yield batches of ``read(item)``. Threads prepare the next batch while the caller works on this one."""
    rest = iter(items)
    with ThreadPoolExecutor() as pool:
        pending = pool.map(read, islice(rest, batch_size))
        while batch := list(pending):
            pending = pool.map(read, islice(rest, batch_size))
            yield batch


def _needs_reducing(reader: Reader) -> bool:
    """Tell whether to scale an image down. An array is in memory already, and a JPEG's decoder has reduced it."""
    if reader.pixels <= MAX_PIXELS or isinstance(reader, formats.ArrayReader):
        return False
    return reader.frame.width * reader.frame.height > MAX_PIXELS


def _full_size(reader: Reader, rendering: Rendering) -> tuple[Image.Image, float]:
    """Render the picture, and give the share of its pixels that have data."""
    values = reader.read(rendering)
    return rendering.render(values), valid_share(values)


def _reduced(reader: Reader, rendering: Rendering) -> tuple[Image.Image, float]:
    """Render the picture scaled down, a strip at a time, and give the share of its pixels that have data."""
    _, _, width, height = reader.frame.whole()
    rgb = Image.new("RGB", (math.ceil(width / REDUCTION), math.ceil(height / REDUCTION)))
    shared, valid = reader.tile_rendering(rendering), 0.0
    for strip in reader.frame.strips(REDUCTION):
        values = reader.read(rendering, strip)
        valid += valid_share(values) * strip.width * strip.height
        rgb.paste(shared.render(values).reduce(REDUCTION), (strip.left // REDUCTION, strip.top // REDUCTION))
    return rgb, valid / reader.pixels


def _is_system_folder(folder: Path) -> bool:
    name = folder.name.lower()
    if name.startswith(".") or name in _SYSTEM_FOLDERS or name.endswith(_SYSTEM_FOLDER_SUFFIXES):
        return True
    if folder.parent.suffix == ".photoslibrary":  # Apple's keeps the photographs beside several sizes of each.
        return name not in ("originals", "masters")
    with suppress(OSError):
        return bool(getattr(folder.stat(), "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN)  # Only on Windows.
    return False
