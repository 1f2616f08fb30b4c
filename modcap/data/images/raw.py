"""Reads a camera's RAW file by its embedded preview, and pairs it with the JPEG that was shot with it."""

import io
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from modcap.errors import require

RAW_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw"),
    *(".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw"),
}
_DEVELOPED_SUFFIXES = {".jpg", ".jpeg", ".heic", ".heif", ".hif"}  # What cameras save beside a RAW file.
_THUMBNAIL_SIDE = 400  # A preview with no longer side shows less than models can see.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF's number for each of LibRaw's flips.


def is_raw(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


def raw_pairs(files: Iterable[Path]) -> dict[Path, Path]:
    """Map each RAW file to the JPEG or HEIC that has its folder and its name, if ``files`` has exactly one."""
    developed, raws = defaultdict(set), []
    for file in files:
        if is_raw(file):
            raws.append(file)
        elif file.suffix.lower() in _DEVELOPED_SUFFIXES:
            developed[_shot(file)].add(file)
    return {raw: min(twins) for raw in raws if len(twins := developed[_shot(raw)]) == 1}


def open_preview(path: Path) -> Image.Image:
    """Open the largest preview in a RAW file. A file with none, or only a thumbnail, is developed at half size."""
    require("raw", "reading it")
    import rawpy

    try:
        # LibRaw cannot open every name, so it gets the bytes.
        with path.open("rb") as file, rawpy.imread(file) as raw:
            orientation, image = _ORIENTATIONS[raw.sizes.flip], None
            with suppress(rawpy.LibRawNoThumbnailError, rawpy.LibRawUnsupportedThumbnailError):
                preview = raw.extract_thumb().data
                image = Image.open(io.BytesIO(preview)) if isinstance(preview, bytes) else Image.fromarray(preview)
            if image is None or max(image.size) < min(_THUMBNAIL_SIDE, raw.sizes.width // 2):
                image = Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True, user_flip=0))
    except rawpy.LibRawError as error:
        raise ValueError("it is damaged, or a kind of RAW file that LibRaw does not know") from error
    image.getexif()[ExifTags.Base.Orientation] = orientation  # Most previews do not say how the camera was held.
    return image


def _shot(file: Path) -> tuple[Path, str]:
    return file.parent, file.stem.casefold()
