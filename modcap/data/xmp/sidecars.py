"""Says which XMP sidecars and RAW files belong to an image, and reads a sidecar without ExifTool, to check on it."""

import codecs
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from modcap.data.images.picture import SUFFIXES
from modcap.data.images.raw import is_raw, raw_pairs
from modcap.data.records import folded
from modcap.errors import DataError, summarize

Value = tuple[tuple[str, ...], str]  # The names of a property and of the fields within it, and the text there.

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_SYNTAX = {"about", "parseType", "lang"}  # These attributes hold no value.


class Folder:
    """Lists a folder once, and matches its sidecars to its images in any letter case.

    ``photo.jpg.xmp`` is the sidecar of ``photo.jpg``. ``photo.xmp`` is that of the RAW file of that name, or else of
    the only image of that name.
    """

    def __init__(self, path: Path) -> None:
        self._by_name, self._by_stem = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
        self._sidecars = defaultdict[str, list[Path]](list)
        self._raw_files = defaultdict[Path, list[Path]](list)
        self.files = sorted(path.iterdir())
        images = [file for file in self.files if file.suffix.lower() in SUFFIXES]
        for image in images:
            self._by_name[folded(image.name)].append(image)
            self._by_stem[folded(image.stem)].append(image)
        for file in self.files:
            if file.suffix.lower() == ".xmp":
                self._sidecars[folded(file.stem)].append(file)
        for raw, developed in raw_pairs(images).items():
            self._raw_files[developed].append(raw)

    def raw_files(self, image: Path) -> list[Path]:
        """List the RAW files that were shot with a JPEG."""
        return self._raw_files.get(image, [])

    def sidecars(self, image: Path) -> list[Path]:
        """List the image's sidecars that exist, including one that has been made since the folder was listed.

        Raises:
            DataError: A sidecar could be another image's.
        """
        found = []
        for name in (image.name, image.stem):
            usual = image.with_name(f"{name}.xmp")
            for sidecar in filter(os.path.lexists, self._sidecars.get(folded(name)) or [usual]):
                owners = self._owners(sidecar)
                if image in owners and len(owners) > 1:
                    either = summarize([owner.name for owner in owners], separator=" or ")
                    raise DataError(f"{sidecar} could belong to {either}. Name it in full, as in {image.name}.xmp.")
                if image in owners or (name == image.name and not owners):
                    found.append(sidecar)
        return found

    def new_sidecar(self, image: Path) -> Path:
        """Name an image's first sidecar: Lightroom's ``photo.xmp`` for a RAW file, or else ``photo.jpg.xmp``."""
        short = image.with_suffix(".xmp")
        return short if is_raw(image) and self._owners(short) == [image] else image.with_name(f"{image.name}.xmp")

    def _owners(self, sidecar: Path) -> list[Path]:
        name = sidecar.stem
        if images := self._by_name.get(folded(name)):
            return [image for image in images if image.name == name] or images
        images = self._by_stem.get(folded(name), [])
        raws = list(filter(is_raw, images))
        images = [raw for raw in raws if raw.suffix.lower() != ".dng"] or raws or images
        return [image for image in images if image.stem == name] or images


def read_values(sidecar: Path) -> Counter[Value]:
    """Count a sidecar's values, in whichever of RDF's forms it has them.

    Names have no namespace, as programs spell some of those in several ways.

    Raises:
        ElementTree.ParseError: The sidecar is damaged.
    """
    content = sidecar.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is in UTF-16. Save it as UTF-8")
    root = ElementTree.fromstring(content.strip(b"\0"))  # Some programs pad the file.
    values = (value for rdf in root.iter(f"{_RDF}RDF") for value in _values(rdf, ()))
    return Counter((names, " ".join(text.split())) for names, text in values if text.strip())


def _values(element: ElementTree.Element, names: tuple[str, ...]) -> Iterator[Value]:
    if not element.tag.startswith(_RDF):
        names = (*names, element.tag.rpartition("}")[2])
    yield names, element.text or ""
    for attribute, text in element.items():
        if (name := attribute.rpartition("}")[2]) not in _SYNTAX:
            yield (names if attribute.startswith(_RDF) else (*names, name)), text
    for child in element:
        yield from _values(child, names)
