"""Opens an image with the reader that suits it, and holds the readers for Pillow images and arrays.

Pillow reads an image if it sees all that is in it, and rasterio reads the rest. The rule looks at the image alone, so
an image is the same picture whole, in tiles and in training.
"""

import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL import TiffImagePlugin as tiff

from modcap.data.images.profiles import Profile, read_profile
from modcap.data.images.rasters import RasterReader, open_raster
from modcap.data.images.raw import is_raw, open_preview
from modcap.data.images.reader import NO_WINDOW, Alpha, Reader
from modcap.data.images.rendering import Rendering
from modcap.data.images.windows import Frame, Window
from modcap.errors import require

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 64_000_000  # An image with more is scaled down as it is decoded, unless it is cut into tiles.
PIXEL_LIMIT = 500_000_000  # An image with more can only be cut into tiles. Pixel-shift cameras make 400 million.
REDUCTION = 4  # By this factor, each side is scaled down. JPEG's decoder can do that itself.
_MAX_BANDS = 32
TOO_LARGE = f"it has over {PIXEL_LIMIT:,} pixels. Make a smaller copy, or caption a scene in tiles, as with --tile 256"

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
PILLOW_SUFFIXES = {
    *(".jpeg", ".jpg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".tif", ".tiff"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".bmp", ".dib", ".dds", ".ico", ".pcx", ".psd", ".qoi"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".sgi", ".tga"),
}
RASTER_SUFFIXES = {".img", ".ntf", ".nitf", ".bil", ".bip", ".bsq", ".pix", ".hgt", ".dt0", ".dt1", ".dt2"}

_CODESTREAM = b"\xff\x4f\xff\x51"  # Where a JPEG 2000's pixels start.
_DRIVERS = {  # GDAL's name for a format, by a file's first bytes.
    "GTiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ", _CODESTREAM),
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
    "BMP": (b"BM",),
    "GIF": (b"GIF8",),
}
_NATURAL_BANDS = {1: [1], 2: [1], 3: [1, 2, 3], 4: [1, 2, 3]}
_NEW_SUBFILE_TYPE, _IS_OVERVIEW, _IS_MASK = 254, 1, 4
_GDAL_NO_DATA, _WEBP_COMPRESSION = 42113, 50001
_TIFF_DIRECTORIES = 32  # A mask follows its image, or that image's overviews.
_GEOTIFF_TAGS = {33550, 33922, 34264, 34735, 50844}  # Pixel scale, tie points, transform, coordinate system and RPCs.
_GEO_BOXES = (bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"gml.root-instance")  # GeoJP2 and GMLJP2.
_FORMATS_WITH_FRAMES = ("GIF", "WEBP", "PNG", "AVIF", "HEIF")  # An MPO's are previews, and a PSD's are layers.
_REMEMBERED_PIXELS = 4_000_000

# Pillow warns of an image above this setting, and refuses one of twice as many pixels.
Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# glibc gives a freed block of over 32 MiB back. Pillow's own 16 MiB ones would pile up in every thread that decodes.
Image.core.set_block_size(64 * 2**20)


@contextmanager
def open_image(source: Any, whole: bool = False) -> Iterator[Reader]:
    """Open a ``Path``, a file's bytes, a PIL image, an array or a tensor.

    If it will be read ``whole``, a JPEG of over ``MAX_PIXELS`` is opened at its reduced size.
    """
    with ExitStack() as stack:
        if isinstance(source, Path | bytes):
            yield _file_reader(_as_file(source), stack, whole)
        elif isinstance(source, Image.Image):
            name = getattr(source, "filename", None)
            yield PillowReader(source, path=Path(name) if name and isinstance(name, str) else None)
        else:
            yield ArrayReader(source)


class ArrayReader(Reader):
    """Reads a ``(height, width, bands)`` array, or a ``(bands, height, width)`` tensor."""

    def __init__(self, array: Any) -> None:
        super().__init__()
        if hasattr(array, "detach"):  # A torch tensor. Commands that need no torch come here.
            tensor = (array.float() if array.is_floating_point() else array).detach().cpu()
            array = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy()
        array = np.asanyarray(array)
        self._array = array[..., None] if array.ndim == 2 else array
        if self._array.ndim != 3 or not array.size or array.dtype.kind not in "buif":
            raise self._misshapen()
        self.pixels = array.shape[0] * array.shape[1]

    @property
    def frame(self) -> Frame:
        return Frame(self._array.shape[1], self._array.shape[0])

    @property
    def alpha(self) -> int | None:
        return count if (count := self._array.shape[2]) in (2, 4) else None

    def band_count(self) -> int:
        return 3

    def alpha_use(self, rendering: Rendering) -> Alpha:
        """Take the last band for alpha only if it looks like a mask, since an array marks no band."""
        is_alpha = self.alpha and not rendering.bands and self.alpha_counts(rendering).is_mask
        return Alpha.TRANSPARENCY if is_alpha else Alpha.UNUSED

    def _colours(self, rendering: Rendering, window: Window) -> np.ndarray:
        if self._array.shape[2] > (_MAX_BANDS if rendering.bands else 4):
            raise self._misshapen()
        return _chosen_bands(_crop(self._array, window), rendering)

    def _alpha_band(self, window: Window) -> np.ndarray:
        return np.ma.getdata(_crop(self._array, window))[..., -1]

    def _misshapen(self) -> ValueError:
        return ValueError(
            f"expected an array of (height, width, 1 to 4), or more with `bands`; not {self._array.shape}"
        )


class PillowReader(Reader):
    """Reads an image that Pillow has opened, from ``stream`` and ``path`` if known. It is decoded whole, once."""

    def __init__(self, image: Image.Image, stream: IO[bytes] | None = None, path: Path | None = None) -> None:
        super().__init__()
        self._image, self._stream, self._path = image, stream, path
        self._decoded: np.ndarray | None = None
        self.pixels = image.width * image.height
        self.has_further_pages = stream is not None and _has_further_pages(image, stream)
        # Pillow turns a TIFF by itself, and forgets how once it has.
        self._frame: Frame | None = None
        if isinstance(image, tiff.TiffImageFile):
            self._frame = Frame(image.tag_v2[tiff.IMAGEWIDTH], image.tag_v2[tiff.IMAGELENGTH], _orientation(image))

    @property
    def frame(self) -> Frame:
        return self._frame or Frame(*self._image.size, _orientation(self._image))

    @property
    def alpha(self) -> int | None:
        self._image.load()  # A PNG may name its transparent colour after its pixels.
        return self._array(NO_WINDOW).shape[2] if self._image.has_transparency_data else None

    @property
    def profile(self) -> Profile | None:
        profile = _profile(self._image)
        return None if profile is None or profile.mode == "CMYK" else profile

    @property
    def is_georeferenced(self) -> bool:
        return self._measured("georeferenced", self._has_georeferencing)

    @property
    def is_four_band_raster(self) -> bool:
        return self._image.mode == "RGBA" and (self._image.format in ("TIFF", "JPEG2000") or self.is_georeferenced)

    def band_count(self) -> int:
        self._array(NO_WINDOW)
        return 3

    def _has_georeferencing(self) -> bool:
        if isinstance(self._image, tiff.TiffImageFile) and _GEOTIFF_TAGS & self._image.tag_v2.keys():
            return True
        if self._image.format == "JPEG2000" and self._stream:
            boxes = _head(self._stream).partition(_CODESTREAM)[0]
            if any(box in boxes for box in _GEO_BOXES):
                return True
        return self._path is not None and _has_geo_sidecar(self._path)

    def _colours(self, rendering: Rendering, window: Window) -> np.ndarray:
        return _chosen_bands(self._array(window), rendering)

    def _alpha_band(self, window: Window) -> np.ndarray:
        return self._array(window)[..., -1]

    def _array(self, window: Window) -> np.ndarray:
        """Give a window's bands, upright. If the image has any transparency, the last band is alpha."""
        image = self._image
        if image.width * image.height > MAX_PIXELS:  # A second copy of all of it would double the memory.
            image.load()
            held = Frame(*image.size, _orientation(image))
            left, top, width, height = held.stored(window)
            return held.upright(_bands(image.crop((left, top, left + width, top + height))))
        if self._decoded is None:
            self._decoded = self._decode()
        return _crop(self._decoded, window)

    def _decode(self) -> np.ndarray:
        image = self._image
        image.load()
        if self._stream and image.format == "PNG" and image.mode.startswith("RGB"):
            self._stream.seek(0)
            if (header := self._stream.read(25))[24] == 16:  # Pillow keeps 8 of a colour's 16 bits.
                return self.frame.upright(_decode_16_bit_png(header + self._stream.read()))
        return _bands(ImageOps.exif_transpose(image) if _orientation(image) != 1 else image)


def _as_file(source: Path | bytes) -> Path | io.BytesIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if stat.S_ISREG(source.stat().st_mode):
        return source
    if source.is_fifo() and source.is_relative_to("/dev"):  # The shell's /dev/stdin or <(command).
        return io.BytesIO(source.read_bytes())
    if source.is_dir():
        next(source.iterdir(), None)  # If it cannot be listed, this says why.
    raise ValueError("not an image, but a folder, a pipe or a device")


def _file_reader(file: Path | io.BytesIO, stack: ExitStack, whole: bool) -> Reader:
    path = file if isinstance(file, Path) else None
    suffix = path.suffix.lower() if path else ""
    if suffix in RASTER_SUFFIXES:  # Some have no header, and Pillow could take their numbers for one.
        return _raster_reader(file, stack)
    if path and is_raw(path):
        return PillowReader(stack.enter_context(open_preview(path)))
    stream: IO[bytes] = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
    start = stream.read(12)
    driver = next((name for name, starts in _DRIVERS.items() if start.startswith(starts)), None)
    orientation = 1
    try:
        image = stack.enter_context(Image.open(stream))
    except Image.DecompressionBombError:
        if whole or not driver:
            raise
    except Image.UnidentifiedImageError:
        if suffix in HEIF_SUFFIXES or start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            require("heif", "reading it")
        # Only a file that the user names as another format, such as a VRT, may be anything that GDAL knows.
        if driver not in ("GTiff", "JP2OpenJPEG") and suffix in {"", *PILLOW_SUFFIXES, *HEIF_SUFFIXES}:
            raise
    else:
        if not driver or _suits_pillow(image, stream, path, whole):
            reader = PillowReader(image, stream, path)
            if whole and reader.pixels > MAX_PIXELS and driver == "JPEG":
                image.draft(None, (image.width // REDUCTION, image.height // REDUCTION))
            return reader
        if image.format != "PNG" or "exif" in image.info:  # Pillow would decode a whole PNG to look for it.
            orientation = _orientation(image)
    stream.seek(0)
    return _raster_reader(file, stack, driver, orientation)


def _raster_reader(
    file: Path | io.BytesIO, stack: ExitStack, driver: str | None = None, orientation: int = 1
) -> RasterReader:
    reader = RasterReader(stack.enter_context(open_raster(file, driver)), orientation)
    if isinstance(file, Path) and reader.pixels > _REMEMBERED_PIXELS:
        status = file.stat()
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        reader.measurements = _shared_measurements(file.absolute(), *stamp)
    return reader


@lru_cache(maxsize=8)
def _shared_measurements(path: Path, *stamp: int) -> dict[Any, Any]:
    """Give the measurements that all readers of one large file share, as the review opens it again for every tile."""
    return {}


def _suits_pillow(image: ImageFile.ImageFile, stream: IO[bytes], path: Path | None, whole: bool) -> bool:
    return _pillow_sees_all(image, stream) and not _has_data_sidecar(path) and _fits_pillow(image, whole)


def _fits_pillow(image: ImageFile.ImageFile, whole: bool) -> bool:
    """Tell whether Pillow should decode an image of this size. It holds all of it, where rasterio holds a few rows."""
    if image.width * image.height <= MAX_PIXELS or (whole and image.format in ("JPEG", "MPO")):
        return True
    if image.format == "PNG" and image.mode.startswith("RGB") and "16" in str(image.tile[0][3]):
        return False  # 16-bit colour would need several gigabytes.
    # GDAL would take a transparent colour for no-data, and a one-bit PNG's white for the darkest grey.
    return "transparency" in image.info or image.mode == "1" or find_spec("rasterio") is None


def _pillow_sees_all(image: Image.Image, stream: IO[bytes]) -> bool:
    if isinstance(image, tiff.TiffImageFile):
        return _is_plain_tiff(image) and not any(kind & _IS_MASK for kind in _subfile_types(stream))
    if image.format == "JPEG2000":
        header = _head(stream).partition(_CODESTREAM)[2]
        return header[38:39] == b"\x07"  # The first band's Ssiz: unsigned, and 8 bits.
    return True


def _is_plain_tiff(image: tiff.TiffImageFile) -> bool:
    """Tell whether Pillow reads this TIFF without loss.

    Pillow drops further bands, no-data and all but 8 bits, ignores a sign, and misreads blocks left unwritten.
    """
    tags = image.tag_v2
    return (
        tags.get(tiff.SAMPLESPERPIXEL, 1) <= len(image.getbands())
        and (image.mode != "RGBA" or tiff.EXTRASAMPLES in tags)
        and max(tags.get(tiff.BITSPERSAMPLE, [1])) <= 8
        and max(tags.get(tiff.SAMPLEFORMAT, [1])) == 1
        and _GDAL_NO_DATA not in tags
        and tags.get(tiff.COMPRESSION) != _WEBP_COMPRESSION
        and 0 not in tags.get(tiff.STRIPOFFSETS, tags.get(tiff.TILEOFFSETS, []))
    )


def _head(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read(2**20)


def _subfile_types(stream: IO[bytes]) -> Iterator[int]:
    """Give the flags of each of a TIFF's first directories, which tell a page from an overview or a mask."""
    stream.seek(0)
    header = stream.read(16)
    directory = tiff.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])  # A BigTIFF's is longer.
    for _ in range(_TIFF_DIRECTORIES):
        if not directory.next:
            break
        stream.seek(directory.next)
        directory.load(stream)
        if tiff.IMAGEWIDTH not in directory:  # Some writers end the chain with rubbish.
            break
        yield directory.get(_NEW_SUBFILE_TYPE, 0)


def _has_further_pages(image: Image.Image, stream: IO[bytes]) -> bool:
    if isinstance(image, tiff.TiffImageFile):
        return sum(not kind & (_IS_OVERVIEW | _IS_MASK) for kind in _subfile_types(stream)) > 1
    return image.format in _FORMATS_WITH_FRAMES and getattr(image, "is_animated", False)


def _aux_xml(path: Path) -> bytes:
    """Read the ``.aux.xml`` sidecar, in which GDAL keeps what it could not write to the image's own file."""
    with suppress(OSError):
        if (notes := Path(f"{path}.aux.xml")).is_file():
            return notes.read_bytes()
    return b""


def _has_data_sidecar(path: Path | None) -> bool:
    """Tell whether a sidecar file holds a mask, a no-data value, a scale or an offset."""
    if path is None:
        return False
    notes, has_mask = _aux_xml(path), os.path.isfile(f"{path}.msk")  # noqa: PTH113 - Path.is_file can raise.
    return has_mask or any(tag in notes for tag in (b"<NoDataValue", b"<Scale>", b"<Offset>"))


def _has_geo_sidecar(path: Path) -> bool:
    """Tell whether a world file or GDAL's ``.aux.xml`` sidecar georeferences the image."""
    suffix = path.suffix.lower()
    endings = (f".{suffix[1:2]}{suffix[-1:]}w", f"{suffix or '.'}w", ".wld")  # As in a.pgw, a.pngw and a.wld.
    world_files = (path.with_suffix(case) for ending in endings for case in (ending, ending.upper()))
    notes = _aux_xml(path)
    return any(map(os.path.isfile, world_files)) or b"<GeoTransform" in notes or b"<GCPList" in notes


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _profile(image: Image.Image) -> Profile | None:
    """Give the image's colour profile, unless it is left over from before the image had colours of this kind."""
    profile = read_profile(image.info.get("icc_profile"))
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    kind = "CMYK" if image.mode == "CMYK" else "L" if is_grey else "RGB"
    return profile if profile and profile.mode == kind else None


def _bands(image: Image.Image) -> np.ndarray:
    """Give ``(height, width, bands)``: RGB, or grey of more than 8 bits; and alpha if there is any transparency."""
    if image.mode == "CMYK" and (profile := _profile(image)):
        return np.asarray(profile.to_srgb(image))
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return np.asarray(image if image.mode == mode else image.convert(mode))
    grey = np.asarray(image)[..., None]
    if image.has_transparency_data:
        return np.dstack([grey, np.where(grey == image.info["transparency"], 0, 255).astype(grey.dtype)])
    return grey


def _crop(array: np.ndarray, window: Window) -> np.ndarray:
    left, top, width, height = window
    return array[top : top + height, left : left + width]


def _chosen_bands(array: np.ndarray, rendering: Rendering) -> np.ndarray:
    count = array.shape[2]
    bands = list(rendering.choose(count, _NATURAL_BANDS.get(count)))
    return array if bands == [*range(1, count + 1)] else array[..., [band - 1 for band in bands]]


def _decode_16_bit_png(content: bytes) -> np.ndarray:
    import cv2

    array = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise ValueError("it is a damaged PNG")
    return array[..., [2, 1, 0, 3][: array.shape[2]]]  # OpenCV has blue first.
