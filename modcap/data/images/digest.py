"""Tells whether two files hold the same picture, whatever their descriptions, keywords and ratings.

Nothing is decoded. Each format's reader yields the parts of a file that decide its picture, which include its
orientation, its colour profile and its georeferencing.
"""

import hashlib
import io
import os
import struct
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image
from PIL import TiffImagePlugin as tiff

Parts = Iterator[bytes]

_CHUNK = 2**18
_START_OF_SCAN, _APP1, _APP2 = 0xDA, 0xE1, 0xE2
_JPEG_METADATA = {0xE0, _APP1, 0xED, 0xFE}  # JFIF, EXIF and XMP, IPTC, and comments.
_PNG_METADATA = {b"tEXt", b"zTXt", b"iTXt", b"tIME", b"eXIf"}
_WEBP_METADATA = {b"VP8X", b"XMP ", b"EXIF"}  # The first says which of the others there are.
_HEIF_METADATA = {b"Exif", b"mime"}
_HEIF_BRANDS = {b"heic", b"heix", b"mif1", b"avif"}
_TIFF_BLOCKS = {273: 279, 324: 325, 513: 514}  # The offsets of strips, tiles or a JPEG, and their lengths.
_TIFF_METADATA = {
    *(269, 270, 305, 306, 315, 33432, 18246, 18249, *range(40091, 40096)),  # Titles, authors, dates and ratings.
    *(700, 33723, 34377),  # XMP, IPTC and Photoshop's.
    *(330, 34665, 34853, 40965),  # The offsets of other directories.
}
_DAMAGE = (ValueError, LookupError, TypeError, SyntaxError, OverflowError, struct.error)


def picture_digest(path: Path) -> str:
    """Hash a JPEG, PNG, TIFF, WebP, HEIC or AVIF file less its metadata, and any other or damaged file whole."""
    with path.open("rb") as file:
        try:
            return _hashed(_parts(file))
        except _DAMAGE:
            return _hashed(_rest(file, 0))


def is_same_picture(first: Path, second: Path) -> bool:
    """Tell whether two files differ in nothing but metadata. Of a damaged file, that cannot be told."""
    with first.open("rb") as one, second.open("rb") as other:
        try:
            return all(a == b for a, b in zip_longest(_parts(one), _parts(other)))
        except _DAMAGE:
            return False


def has_separable_metadata(path: Path) -> bool:
    """Tell whether a file is in one of the formats whose metadata can be told from their picture."""
    with path.open("rb") as file:
        return _reader(file.read(12)) is not None


def _reader(start: bytes) -> Callable[[IO[bytes]], Parts] | None:
    if start.startswith(b"\xff\xd8\xff"):
        return _jpeg
    if start.startswith(b"\x89PNG"):
        return _png
    if start.startswith((b"II*\0", b"MM\0*")):
        return _tiff
    if start.startswith(b"RIFF") and start[8:] == b"WEBP":
        return _webp
    return _heif if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS else None


def _parts(file: IO[bytes]) -> Parts:
    reader = _reader(file.read(12))
    return reader(file) if reader else _rest(file, 0)


def _hashed(parts: Parts) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _jpeg(file: IO[bytes]) -> Parts:
    place, orientation, index_at = 2, b"1", None
    while True:
        prefix, marker, length = struct.unpack(">BBH", _read(file, place, 4))
        if prefix != 0xFF:
            raise ValueError("no marker")
        if marker == 0xFF:  # Padding.
            place += 1
            continue
        if marker == _START_OF_SCAN:
            break
        content = _read(file, place + 4, length - 2)
        if marker == _APP1 and content.startswith(b"Exif\0\0"):
            orientation = _orientation(content)
        elif marker == _APP2 and content.startswith(b"MPF\0"):
            index_at = place
        elif marker not in _JPEG_METADATA:
            yield bytes([marker]) + content
        place += 2 + length
    yield orientation
    if index_at:  # A gain map or a depth map is found by its distance from this index.
        yield str(place - index_at).encode()
    yield from _rest(file, place)


def _png(file: IO[bytes]) -> Parts:
    place, kind, orientation = 8, b"", b"1"
    while kind != b"IEND":
        length, kind = struct.unpack(">I4s", _read(file, place, 8))
        if kind == b"eXIf":
            orientation = _orientation(_read(file, place + 8, length))
        elif kind not in _PNG_METADATA:
            yield from _span(file, place + 4, length + 4)
        place += length + 12
    yield orientation
    yield from _rest(file, place)


def _webp(file: IO[bytes]) -> Parts:
    place, end, orientation = 12, 8 + int.from_bytes(_read(file, 4, 4), "little"), b"1"
    while place < end:
        kind, length = struct.unpack("<4sI", _read(file, place, 8))
        if kind == b"EXIF":
            orientation = _orientation(_read(file, place + 8, length))
        elif kind not in _WEBP_METADATA:
            yield from _span(file, place, length + 8)
        place += 8 + length + length % 2
    yield orientation


def _tiff(file: IO[bytes]) -> Parts:
    directory, seen = tiff.ImageFileDirectory_v2(_read(file, 0, 8)), set()
    while directory.next and directory.next not in seen:
        seen.add(directory.next)
        file.seek(directory.next)
        directory.load(file)
        if tiff.IMAGEWIDTH not in directory:
            raise ValueError("no image")
        for tag in sorted(directory.keys() - _TIFF_METADATA):
            if tag in _TIFF_BLOCKS:
                offsets, lengths = (_as_tuple(directory[each]) for each in (tag, _TIFF_BLOCKS[tag]))
                for offset, length in zip(offsets, lengths, strict=True):
                    yield from _span(file, offset, length)
            else:
                yield repr((tag, directory[tag])).encode()


def _heif(file: IO[bytes]) -> Parts:
    boxes = dict(_boxes(file, 0, file.seek(0, os.SEEK_END)))
    if b"moov" in boxes:
        raise ValueError("a sequence, whose frames are no items")
    start, end = boxes[b"meta"]
    meta = dict(_boxes(file, start + 4, end))
    start, end = meta[b"iprp"]  # Sizes, rotation and colour.
    yield from _span(file, start, end - start)
    kinds = dict(_heif_kinds(file, *meta[b"iinf"]))
    for item, is_inline, offset, length in sorted(_heif_extents(file, *meta[b"iloc"]), key=lambda extent: extent[0]):
        if kinds[item] not in _HEIF_METADATA:
            yield from _span(file, offset + (meta[b"idat"][0] if is_inline else 0), length)


def _boxes(file: IO[bytes], place: int, end: int) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Yield each ISO box between two offsets: its type, and where its content starts and ends."""
    while place + 8 <= end:
        (length, kind), header = struct.unpack(">I4s", _read(file, place, 8)), 8
        if length == 1:
            length, header = int.from_bytes(_read(file, place + 8, 8)), 16
        box_end = place + max(length, header) if length else end
        yield kind, (place + header, box_end)
        place = box_end


def _heif_kinds(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield each item's number and type, from the box ``iinf``."""
    count_size = 4 if _read(file, start, 1)[0] else 2
    for _, (entry, _) in _boxes(file, start + 4 + count_size, end):
        layout = struct.Struct(">4xH2x4s" if _read(file, entry, 1)[0] == 2 else ">4xI2x4s")
        item, kind = layout.unpack(_read(file, entry, layout.size))
        yield item, kind


def _heif_extents(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, bool, int, int]]:
    """Yield each piece of an item, from ``iloc``: the item, whether it is in ``idat``, its offset and its length."""
    box = io.BytesIO(_read(file, start, end - start))

    def number(size: int) -> int:
        return int.from_bytes(_read(box, box.tell(), size))

    version, _ = number(1), number(3)
    (offset_size, length_size), (base_size, index_size) = divmod(number(1), 16), divmod(number(1), 16)
    item_size = 4 if version == 2 else 2
    for _ in range(number(item_size)):
        item, method, _, base = number(item_size), number(2 if version else 0), number(2), number(base_size)
        for _ in range(number(2)):
            _, offset, length = number(index_size if version else 0), number(offset_size), number(length_size)
            if not length:
                raise ValueError("an item that runs to the file's end")
            yield item, method == 1, base + offset, length


def _orientation(content: bytes) -> bytes:
    exif = Image.Exif()
    exif.load(content)
    return str(exif.get(ExifTags.Base.Orientation, 1)).encode()


def _as_tuple(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


def _read(file: IO[bytes], start: int, length: int) -> bytes:
    return b"".join(_span(file, start, length))


def _rest(file: IO[bytes], start: int) -> Parts:
    return _span(file, start, file.seek(0, os.SEEK_END) - start)


def _span(file: IO[bytes], start: int, length: int) -> Parts:
    file.seek(start)
    for left in range(length, 0, -_CHUNK):
        chunk = file.read(min(left, _CHUNK))
        if len(chunk) < min(left, _CHUNK):
            raise ValueError("the file ends early")
        yield chunk
