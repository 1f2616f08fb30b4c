"""Reads a photograph's description, and merges a caption and keywords into its sidecars or into the file itself.

A file that modcap writes also gets ``modcap:Wrote``, with a hash of each text that was written. Any other text is a
person's, so a caption becomes theirs as soon as they edit it.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self
from xml.etree.ElementTree import ParseError

from modcap.data.images.digest import has_separable_metadata, is_same_picture
from modcap.data.images.raw import is_raw
from modcap.data.records import folded
from modcap.data.xmp.exiftool import Assignment, ExifTool, Tags
from modcap.data.xmp.replacing import Stamp, check_replaceable, remove_leftovers, replacing, stamp
from modcap.data.xmp.sidecars import Folder, read_values
from modcap.errors import DataError
from modcap.utils.files import digest

ALT_TEXT_LIMIT = 250  # IPTC's, in characters.

_DESCRIPTION, _ALT_TEXT = "XMP-dc:Description", "XMP-iptcCore:AltTextAccessibility"
_KEYWORDS, _OLD_KEYWORDS, _WROTE = "XMP-dc:Subject", "IPTC:Keywords", "XMP-modcap:Wrote"
_TAKEN, _CREDENTIALS = "ExifIFD:DateTimeOriginal", "JUMBF:JUMDLabel"
_EXIF_DESCRIPTION = "IFD0:ImageDescription"
# A program may read a sidecar in place of the image's own XMP, so a new one starts with these.
_INHERITED = (
    *("XMP-xmp:Rating", "XMP-xmp:Label", "XMP-dc:Title", "XMP-dc:Creator", "XMP-dc:Rights"),
    *(_KEYWORDS, "XMP-lr:HierarchicalSubject"),
)
# Where programs keep a description, in order of preference. Each may be followed by a language, as in "-de".
_DESCRIPTIONS = (
    _DESCRIPTION,
    "XMP-tiff:ImageDescription",
    "IPTC:Caption-Abstract",
    _EXIF_DESCRIPTION,
    "PNG:Description",
)
_READ = (*(f"{tag}*" for tag in _DESCRIPTIONS), _ALT_TEXT, _KEYWORDS, _OLD_KEYWORDS, _WROTE, _TAKEN, _CREDENTIALS)
# What cameras and programs put there by themselves. Lightroom copies it from EXIF into XMP.
_BOILERPLATE = re.compile(
    r"(OLYMPUS|MINOLTA|KONICA MINOLTA|SANYO|SAMSUNG|GE) DIGITAL CAMERA|KODAK Digital Still Camera|SONY DSC"
    r'|SAMSUNG CSC|DCF 1\.0|DCIM[\\/]\S+|Exif_JPEG_\w+|Created with GIMP|\{"shape": .*\}|ImageJ=.*|<\?xml .*',
    re.DOTALL,
)
_CAMERA_MODES = {"default", "dav", "cof", "sdr", "hdr", "rhdr", "mde", "btr", "oznor"}  # In EXIF, by drones and phones.
_MERGED = {"description", "AltTextAccessibility", "subject", "Wrote"}  # The properties' names in XML.
_MOST_PADDING = 2**16  # In bytes. ExifTool drops XMP's padding, and any other data that it finds no pointer to.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Description(NamedTuple):
    """A photograph's description.

    Attributes:
        file: The sidecar or the image that holds it.
        is_generated: Whether modcap wrote it, and nobody has changed it since.
    """

    text: str
    file: Path
    is_generated: bool


class Metadata(NamedTuple):
    """What one sidecar or image held when it was read. ``image`` is the file that it describes."""

    file: Path
    image: Path
    stamp: Stamp
    tags: Tags

    @property
    def is_sidecar(self) -> bool:
        return self.file != self.image

    @property
    def hashes(self) -> list[str]:
        return self.text(_WROTE).split()

    def text(self, tag: str) -> str:
        return _clean(" ".join(self.tags.get(tag, [])))

    def wrote(self, text: str) -> bool:
        return _hash(_clean(text)) in self.hashes

    def descriptions(self) -> Iterator[Description]:
        for name in _DESCRIPTIONS:
            for tag in sorted(tag for tag in self.tags if tag == name or tag.startswith(f"{name}-")):
                text = self.text(tag)
                is_cameras = _BOILERPLATE.fullmatch(text) or (name == _EXIF_DESCRIPTION and text in _CAMERA_MODES)
                if text and not is_cameras:
                    yield Description(text, self.file, self.wrote(text))


class Photograph(NamedTuple):
    """An image with any RAW file of its own, and the metadata of them all. Sidecars come first."""

    images: list[Path]
    metadata: list[Metadata]

    @property
    def description(self) -> Description | None:
        """The first description that a person wrote, or else one of modcap's."""
        found = [description for each in self.metadata for description in each.descriptions()]
        return min(found, key=lambda description: description.is_generated, default=None)

    def embedded(self, image: Path) -> Metadata:
        return next(each for each in self.metadata if each.file == image)

    @property
    def is_described_by_a_person(self) -> bool:
        return self.description is not None and not self.description.is_generated


class Library:
    """Reads and writes photographs' metadata through one ExifTool process. Threads may share it.

    Each folder is listed once, so make a new library to see images that have come since. A file that cannot be read or
    written raises a ``DataError``, and stays as it was.

    Args:
        purpose: What needs ExifTool, for the message that says how to install it.

    Raises:
        MissingExtraError: ExifTool is not installed.
    """

    def __init__(self, purpose: str = "reading XMP") -> None:
        self._exiftool = ExifTool(purpose)
        self._folders: dict[Path, Folder] = {}
        self._tidied: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exiftool.close()

    def files(self, image: Path) -> list[Path]:
        """List the files that ``read`` would open. The description can change only when one of them does."""
        with _named_errors(image, "read"):
            return [file for file, _ in self._files(image)]

    def read(self, image: Path) -> Photograph:
        with _named_errors(image, "read"):
            files = self._files(image)
        images = [own for file, own in files if file == own]
        return Photograph(images, [self._read(file, own) for file, own in files])

    def is_current(self, photograph: Photograph) -> bool:
        """Tell whether ``read`` would give the same again."""
        image = photograph.images[0]
        with _named_errors(image, "read"):
            now = [(file, stamp(file)) for file in self.files(image)]
        return now == [(each.file, each.stamp) for each in photograph.metadata]

    def places(self, photograph: Photograph, sidecar: bool, embed: bool) -> list[Metadata]:
        """Give the files to write to. A RAW file, or one that cannot be embedded in, has only sidecars."""
        places = []
        for image in photograph.images:
            *sidecars, own = (each for each in photograph.metadata if each.image == image)
            with _named_errors(image, "read"):
                embeds = embed and not is_raw(image) and has_separable_metadata(image)
            if embeds:
                places.append(own)
            if sidecar or not embeds:
                places += sidecars or [Metadata(self._folder(image).new_sidecar(image), image, (), {})]
        return places

    def merge(self, photograph: Photograph, place: Metadata, caption: str, keywords: Sequence[str] = ()) -> bool:
        """Write a generated caption, if any, and add keywords to one of the ``places``. Tell whether it changed."""
        changes, texts = [], []
        if _clean(caption) not in ("", place.text(_DESCRIPTION)):
            changes = _describing(place, _clean(caption))
            texts = [change.value for change in changes]
        if added := _new_keywords(photograph, place, keywords):
            changes += [Assignment(_KEYWORDS, keyword, "+=") for keyword in added]
            texts += [_keyword_mark(keyword) for keyword in added]
        if changes:
            hashes = dict.fromkeys([*place.hashes, *map(_hash, texts)])
            self._write(photograph, place, [*changes, Assignment(_WROTE, " ".join(hashes))])
        return bool(changes)

    def correct(self, photograph: Photograph, text: str) -> list[Path]:
        """Write a person's description wherever the photograph has one, or else to a sidecar, and give those files.

        An empty text deletes the description. A file that has changed since ``read`` is refused.
        """
        text = _clean(text)
        described = {each.file for each in photograph.metadata if any(each.descriptions())}
        places = [place for place in self.places(photograph, sidecar=True, embed=True) if place.file in described]
        places = places or self.places(photograph, sidecar=True, embed=False)
        for place in places:
            self.check(photograph, place)
        for place in places:
            if changes := _describing(place, text):
                hashes = [each for each in place.hashes if each != _hash(text)]
                self._write(photograph, place, [*changes, Assignment(_WROTE, " ".join(hashes))])
        return [place.file for place in places]

    def check(self, photograph: Photograph, place: Metadata) -> None:
        """Refuse a place that must not be written."""
        with _named_errors(place.file, "written"):
            check_replaceable(place.file)
        if "c2pa" in place.text(_CREDENTIALS):
            raise DataError(f"{place.file} has Content Credentials, which embedding would make invalid. Use --xmp.")
        if not place.is_sidecar and _is_cloud_optimised(place.file):
            raise DataError(f"{place.file} is a cloud-optimised GeoTIFF, which embedding would undo. Use --xmp.")
        # Only minutes and seconds count, as a time zone may have been corrected in one file.
        times = {each.text(_TAKEN)[14:19] for each in photograph.metadata if not each.is_sidecar} - {""}
        if place.image != photograph.images[0] and len(times) > 1:
            raise DataError(f"{place.image} was not taken when {photograph.images[0].name} was. Rename one.")

    def _folder(self, file: Path) -> Folder:
        if file.parent not in self._folders:
            self._folders[file.parent] = Folder(file.parent)
        return self._folders[file.parent]

    def _files(self, image: Path) -> list[tuple[Path, Path]]:
        """List a photograph's sidecars and then its images, each with the image that it describes."""
        folder = self._folder(image)
        images = [image, *folder.raw_files(image)]
        return [(sidecar, own) for own in images for sidecar in folder.sidecars(own)] + [(own, own) for own in images]

    def _read(self, file: Path, image: Path) -> Metadata:
        with _named_errors(file, "read"):
            as_read, is_empty = stamp(file), not file.stat().st_size
            if not file.is_file():  # ExifTool would search a folder, and wait for a pipe.
                raise ValueError("it is no file")
            if file != image and not is_empty:  # ExifTool would keep only what comes before the damage.
                read_values(file)
            return Metadata(file, image, as_read, {} if is_empty else self._exiftool.read(file, [*_READ, *_INHERITED]))

    def _write(self, photograph: Photograph, place: Metadata, changes: list[Assignment]) -> None:
        self.check(photograph, place)
        if place.file.parent not in self._tidied:
            self._tidied.add(place.file.parent)
            remove_leftovers(self._folder(place.file).files)
        is_new = place.is_sidecar and not place.tags  # Missing or empty. Any other file has at least its name.
        if is_new:
            changes = [*changes, *_inherited(photograph.embedded(place.image), changes)]
        # Libraries sort images with no EXIF by their time of change, and notice a changed sidecar by it.
        keep_time = not place.is_sidecar
        cure = "" if place.is_sidecar else " Use --xmp."
        with _named_errors(place.file, "written", cure), replacing(place.file, place.stamp, keep_time) as partial:
            with partial.open("wb") as copy:
                self._exiftool.write_copy(None if is_new else place.file, changes, copy)
            if not place.is_sidecar:
                _check_image_copy(place.file, partial)
            elif not is_new:
                _check_sidecar_copy(place.file, partial)


def alt_text(caption: str) -> str:
    """Shorten a caption to IPTC's limit: to its first sentences, or else to its first words."""
    if len(caption) <= ALT_TEXT_LIMIT:
        return caption
    if sentences := re.match(rf".{{{ALT_TEXT_LIMIT // 5},{ALT_TEXT_LIMIT - 1}}}([.!?](?=\s)|[。！？।])", caption, re.S):  # noqa: RUF001
        return sentences[0]
    words = re.match(rf".{{{ALT_TEXT_LIMIT // 2},{ALT_TEXT_LIMIT - 1}}}(?=\s)", caption, re.S)
    return (words[0].rstrip() if words else caption[: ALT_TEXT_LIMIT - 1]) + "…"


def _is_cloud_optimised(image: Path) -> bool:
    with image.open("rb") as file:
        return b"GDAL_STRUCTURAL_METADATA" in file.read(64)


def _check_image_copy(image: Path, copy: Path) -> None:
    if image.stat().st_size - copy.stat().st_size > _MOST_PADDING or not is_same_picture(image, copy):
        raise ValueError("it is damaged, or more than its metadata would change")


def _check_sidecar_copy(sidecar: Path, copy: Path) -> None:
    try:
        old, new = read_values(sidecar), read_values(copy)
    except ParseError as error:  # ExifTool calls its copy UTF-8, and converts no older encoding.
        raise ValueError("ExifTool would damage it. Save it as UTF-8") from error
    if changed := {names[0] for names, _ in (old - new) + (new - old) if names} - _MERGED:
        raise ValueError(f"ExifTool would also change its {min(changed)}. Save it again with your photo program")


def _describing(place: Metadata, text: str) -> list[Assignment]:
    """Set the description, and the alt text unless a person wrote one of its own. Other languages stay."""
    old, old_alt = place.text(_DESCRIPTION), place.text(_ALT_TEXT)
    if not text and not old:
        return []
    changes = [Assignment(f"{_DESCRIPTION}-x-default", text)]
    if not old_alt or old_alt == alt_text(old) or place.wrote(old_alt):
        changes.append(Assignment(f"{_ALT_TEXT}-x-default", alt_text(text)))
    return changes


def _inherited(embedded: Metadata, changes: list[Assignment]) -> list[Assignment]:
    """Give what a new sidecar copies from its image, besides the ``changes`` that are made to it."""
    values = {tag: embedded.tags.get(tag, []) for tag in _INHERITED}
    values[f"{_DESCRIPTION}-x-default"] = [each.text for each in embedded.descriptions() if not each.is_generated][:1]
    changed = {change.tag for change in changes}
    return [Assignment(tag, _clean(value)) for tag in values if tag not in changed for value in values[tag]]


def _new_keywords(photograph: Photograph, place: Metadata, keywords: Sequence[str]) -> list[str]:
    """Give the keywords to add. One that modcap added before, and that a person has since taken out, stays out."""
    present = place.tags.get(_KEYWORDS, [])
    wanted = [
        keyword for keyword in map(_clean, keywords) if keyword and _hash(_keyword_mark(keyword)) not in place.hashes
    ]
    if wanted and not present:  # A first list hides those that the image has in older places.
        own = photograph.embedded(place.image)
        wanted = [*own.tags.get(_KEYWORDS, own.tags.get(_OLD_KEYWORDS, [])), *wanted]
    new: dict[str, str] = {}
    for keyword in wanted:
        new.setdefault(folded(keyword), keyword)
    return [keyword for key, keyword in new.items() if key not in map(folded, present)]


def _keyword_mark(keyword: str) -> str:
    """Give the text that is hashed for a keyword, so that a description of that one word is not taken for modcap's."""
    return f"\0{folded(keyword)}"


def _hash(text: str) -> str:
    return digest(text)[:10]


def _clean(text: str) -> str:
    """Give a text as it comes back from XML."""
    return _NOT_IN_XML.sub(" ", re.sub(r"\r\n?", "\n", text)).strip()


@contextmanager
def _named_errors(file: Path, verb: str, cure: str = "") -> Iterator[None]:
    """Name the file in any error. The ``cure`` is for a fault in its content."""
    try:
        yield
    except ParseError as error:
        raise DataError(f"{file} is damaged XML ({error}), and is left as it is. Mend it, or move it away.") from error
    except OSError as error:
        raise DataError(f"{file} was not {verb}: {error.strerror or error}.") from error
    except ValueError as error:
        raise DataError(f"{file} was not {verb}: {error}.{cure}") from error
