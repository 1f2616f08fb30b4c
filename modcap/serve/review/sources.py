"""The places where users keep their captions: text sidecars and XMP beside or in each image, or one annotation file."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from modcap.data.annotations.folders import sidecar_captions, sidecars_of, text_files
from modcap.data.names import find_files
from modcap.data.xmp.library import Library
from modcap.errors import DataError, MissingExtraError, summarize
from modcap.serve.review.annotations import AnnotationFile, Entry, line_ending
from modcap.serve.review.items import Given, Item
from modcap.serve.review.scan import is_inside, stamp
from modcap.serve.review.store import Location
from modcap.utils.console import log, printable
from modcap.utils.files import atomic, digest
from modcap.utils.overwriting import owner_of

Form = Literal["text", "xmp"]  # Of the file that an image gets if it has none.
Reader = Callable[[Location, Given], Given]  # It is also given what was read the last time.

_MAX_SIDECAR_BYTES = 2**18
_MARK = "\N{BYTE ORDER MARK}"


class Write(NamedTuple):
    """A file that saving would write, with the items whose captions change in it.

    Attributes:
        run: Writes it, or raises a ``DataError`` and leaves it as it was.
    """

    name: str
    is_new: bool
    items: Sequence[Item]
    run: Callable[[], object]


class Source(ABC):
    """Reads the items' captions from the user's files, and writes them back.

    Attributes:
        note: What the user should know of the last reading.
    """

    note: str | None = None

    @abstractmethod
    @contextmanager
    def reader(self, locations: Sequence[Location]) -> Iterator[Reader]:
        """Give a function that reads an item's captions, for one pass over the collection."""

    @abstractmethod
    @contextmanager
    def writes(self, items: Sequence[Item], form: Form) -> Iterator[Sequence[Write | DataError]]:
        """Give what it takes to save these items' own captions, and the errors of those that cannot be saved."""

    def forms(self) -> dict[Form, str | None]:
        """Give the forms that a new file can have, each with the reason why it cannot be chosen, if there is one."""
        return {}

    def is_xmp(self, given: Given) -> bool:
        return False


class Beside(Source):
    """Finds an image's captions in its text sidecar, or else in its XMP description.

    Args:
        texts: Another folder with the same layout that holds the text sidecars. XMP is then not read.
    """

    def __init__(self, folder: Path, texts: Path | None = None) -> None:
        self._folder, self._texts, self._reads_xmp = folder, texts or folder, texts is None
        self._stems = Counter[str]()
        if self._reads_xmp:
            try:
                Library("reading and writing XMP descriptions").close()
            except MissingExtraError as error:
                self._reads_xmp, self.note = False, str(error)

    def forms(self) -> dict[Form, str | None]:
        return {"text": None, "xmp": self.note} if self._texts == self._folder else {}

    def is_xmp(self, given: Given) -> bool:
        return given.source is not None and not given.source.lower().endswith((".txt", ".caption"))

    @contextmanager
    def reader(self, locations: Sequence[Location]) -> Iterator[Reader]:
        self._stems = Counter(_stem(location.name) for location in locations)
        listing = cache(text_files)

        def read(location: Location, earlier: Given) -> Given:
            image = self._texts / location.name
            try:
                if sidecars := sidecars_of(image, listing(image.parent))[0]:
                    return self._read_text(location.name, sidecars, earlier)
                return self._read_xmp(image, library, earlier) if library else Given([])
            except DataError as error:
                return Given([], error=printable(str(error)))

        with Library() if self._reads_xmp else nullcontext() as library:
            yield read

    @contextmanager
    def writes(self, items: Sequence[Item], form: Form) -> Iterator[Sequence[Write | DataError]]:
        listing = cache(text_files)

        def write(item: Item) -> Write | DataError:
            if item.given.error:
                return DataError(item.given.error)
            if library and (self.is_xmp(item.given) or (form == "xmp" and not item.given.source)):
                return self._xmp_write(item, library)
            image = self._texts / item.name
            sidecars = sidecars_of(image, listing(image.parent))[0]
            # Two images of one stem, such as a.jpg and a.png, each need their whole name.
            new_name = image.name if self._stems[_stem(item.name)] > 1 else image.stem
            path = sidecars[0] if sidecars else image.with_name(f"{new_name}.txt")
            return Write(self._name(path), not sidecars, [item], lambda: _write_text(path, item))

        with Library() if self._reads_xmp else nullcontext() as library:
            yield list(map(write, items))

    def _name(self, path: Path) -> str:
        return printable(path.relative_to(self._texts).as_posix())

    def _read_text(self, name: str, sidecars: list[Path], earlier: Given) -> Given:
        path = sidecars[0]
        if len(sidecars) > 1:
            raise DataError(f"{summarize(sidecars, separator=' and ')} are one image's sidecars. Join them.")
        if self._stems[_stem(name)] > 1 and path.stem.casefold() != Path(name).name.casefold():
            raise DataError(f"{path} could belong to several images. Name it in full: {Path(name).name}{path.suffix}.")
        if (self._name(path), now := stamp(path)) == (earlier.source, earlier.stamp):
            return earlier
        self._check_inside(path)
        try:
            if path.stat().st_size > _MAX_SIDECAR_BYTES:
                raise DataError(f"{path} has over {_MAX_SIDECAR_BYTES >> 10} KB, so it is no caption. Rename it.")
            return Given(_showable(sidecar_captions(path)), self._name(path), stamp=now)
        except OSError as error:
            raise DataError(f"{path} was not read: {error.strerror}.") from error

    def _read_xmp(self, image: Path, library: Library, earlier: Given) -> Given:
        files = library.files(image)
        if (now := digest([stamp(file) for file in files])) == earlier.stamp:
            return earlier
        for file in files:
            self._check_inside(file)
        try:
            description = library.read(image).description
        except DataError:
            if len(files) > 1:
                raise
            description = None  # An image that ExifTool cannot read may still get a text sidecar.
        if not description:
            return Given([], stamp=now)
        return Given(_showable([description.text]), self._name(description.file), stamp=now)

    def _check_inside(self, path: Path) -> None:
        if not is_inside(path, self._texts):
            raise DataError(f"{path} is a link to a file outside the folder, so it is neither read nor written.")

    def _xmp_write(self, item: Item, library: Library) -> Write | DataError:
        def run() -> None:
            photograph = library.read(self._folder / item.name)
            description = photograph.description
            if _showable([description.text] if description else []) != item.given.captions:
                raise _just_edited(item.given.source or item.name)
            library.correct(photograph, item.own[0])

        if len(item.own) > 1:
            return DataError(f"{item.name} has several captions, and XMP holds one description. Keep one.")
        return Write(
            item.given.source or f"{printable(item.name)} (an XMP sidecar)", not item.given.source, [item], run
        )


class Annotations(Source):
    """Finds the captions in one annotation file, by the images' names."""

    def __init__(self, file: AnnotationFile) -> None:
        self._file, self._name = file, printable(file.path.name)
        self._stamp, self._locations = "", list[Location]()
        self._captions: dict[Entry, list[str]] = {}
        self._names: dict[str, str] = {}  # How the file spells each image's name.

    @contextmanager
    def reader(self, locations: Sequence[Location]) -> Iterator[Reader]:
        def read(location: Location, earlier: Given) -> Given:
            captions = self._captions.get(Entry(self._names.get(location.name, ""), location.window))
            return Given([]) if captions is None else Given(_showable(captions), self._name)

        if ((now := stamp(self._file.path)), locations) != (self._stamp, self._locations):
            self._read(locations)
            self._stamp, self._locations = now, list(locations)
        yield read

    @contextmanager
    def writes(self, items: Sequence[Item], form: Form) -> Iterator[Sequence[Write | DataError]]:
        # A new row spells its name as most others do, such as photos/a.jpg for a.jpg.
        starts = Counter(own.removesuffix(name) for name, own in self._names.items() if own.endswith(name))
        start = max(starts, key=starts.__getitem__, default="")
        taken = {entry.name for entry in self._captions}

        def spelling(name: str) -> str:
            # Rows that could not be matched to the image were never shown, so they must not be replaced.
            return self._names.get(name) or (name if start + name in taken else start + name)

        changed = {Entry(spelling(item.name), item.window): item.own for item in items}
        path, as_read = self._file.path, self._stamp

        def run() -> None:
            with _replacing(path) as partial:
                partial.write_bytes(copy.read_bytes())
                if stamp(path) != as_read:
                    raise _just_edited(self._name)

        with TemporaryDirectory() as scratch:
            planned: list[Write | DataError] = [Write(self._name, False, items, run)] if items else []
            try:
                _check_writable(path)
                self._file.write_copy(copy := Path(scratch, path.name), changed)
            except DataError as error:
                planned = [error]
            yield planned

    def _read(self, locations: Sequence[Location]) -> None:
        try:
            captions = self._file.read()
        except OSError as error:
            raise DataError(f"{self._file.path} was not read: {error.strerror}.") from error
        self._names = _spellings(
            {entry.name for entry in captions}, {each.name for each in locations}, self._file.folder
        )
        found = {Entry(self._names.get(each.name, ""), each.window) for each in locations}
        strays = [entry.name for entry in captions if entry not in found]
        self._captions, earlier, self.note = captions, self.note, None
        if strays:
            kind = "tiles" if self._file.is_tiled else "images"
            self.note = printable(
                f"{self._name} names {kind} that are not in this review, or that several fit ({len(strays):,}): "
                f"{summarize(list(dict.fromkeys(strays)), 3)}. Their captions stay as they are."
            )
            if self.note != earlier:
                log(self.note)


def _spellings(written: set[str], images: set[str], folder: Path) -> dict[str, str]:
    """Give, for each of the folder's images, the one of the ``written`` names that means it."""
    meant = defaultdict(list)
    if inexact := sorted(written - images):
        for name, files in find_files(inexact, folder).items():
            if len(files) == 1:
                meant[files[0].relative_to(folder).as_posix()].append(name)
    return {image: names[0] for image, names in meant.items() if len(names) == 1} | {n: n for n in written & images}


def _write_text(path: Path, item: Item) -> None:
    """Write a caption to each line. The file keeps its line endings, and its byte-order mark if it has one."""
    with _replacing(path) as partial:
        if _showable(sidecar_captions(path) if path.exists() else []) != item.given.captions:
            raise _just_edited(path.name)
        old = path.read_bytes().decode() if path.exists() else ""
        ending = line_ending(old)
        text = ending.join(caption.replace("\n", " ") for caption in item.own)
        last = ending if not old.strip() or old.endswith(ending) else ""
        partial.write_bytes(f"{_MARK if old.startswith(_MARK) else ''}{text}{last}".encode())


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    _check_writable(path)
    try:
        with atomic(path) as partial:
            yield partial
    except OSError as error:
        raise DataError(f"{path} was not written: {error.strerror}. Close any program that has it open.") from error


def _check_writable(path: Path) -> None:
    if owner := owner_of(path):
        raise DataError(f"{path} is a file of {owner}, so it is not written. Choose Export.")
    if os.path.lexists(path) and not (path.is_file() and os.access(path, os.W_OK)):
        raise DataError(f"{path} is read-only, or is no file.")


def _just_edited(name: str) -> DataError:
    return DataError(f"{name} has just been edited elsewhere, and is left as it is.")


def _showable(captions: Sequence[str]) -> list[str]:
    """Give captions as a browser's text box gives them back."""
    return [printable(text.replace("\r\n", "\n").replace("\r", "\n"), keep="\n\t") for text in captions if text]


def _stem(name: str) -> str:
    return name.rpartition(".")[0].casefold()


def source_for(folder: Path, captions: Path | None, columns: Mapping[str, str], is_tiled: bool) -> Source | None:
    """Choose the source that ``--captions`` names. Tiles have no files of their own, so they need a table."""
    if captions and captions.is_dir():  # It may be a dataset's folder in Hugging Face's layout.
        captions = next(iter(sorted(captions.glob("metadata.*"))), captions)
    if captions and not captions.is_dir():
        return Annotations(AnnotationFile(captions, folder, columns, is_tiled))
    return None if is_tiled else Beside(folder, captions)
