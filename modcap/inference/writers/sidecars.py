"""Writes each caption beside its image as it comes: the contract for that, and text sidecars."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from modcap.errors import ConfigError, DataError, summarize
from modcap.inference.inputs import Inputs, absolute
from modcap.inference.journal import Fields
from modcap.inference.writers.base import WRITERS, Row, Writer
from modcap.utils.files import atomic
from modcap.utils.overwriting import check_folder


class ImageOutput(ABC):
    """Base of the outputs that lie beside or in each image, and are written one image at a time.

    ``outdated`` is what the job said of a file before its picture changed. A ``DataError`` fails only that file.
    Threads write different files at once.
    """

    @abstractmethod
    def needs_caption(self, file: str, outdated: Sequence[Fields]) -> bool:
        """Tell whether anything would be written for a file, so that the model's work is spared if not."""

    @abstractmethod
    def write(self, file: str, fields: Fields, outdated: Sequence[Fields], is_repeat: bool) -> None:
        """Write a file's caption, unless what is there must stay. A resumed job repeats those that it has made."""

    @abstractmethod
    def summary(self) -> str:
        """Say what was written, and what was kept."""

    def close(self) -> None:  # noqa: B027 - Most have nothing to close.
        """End whatever was started."""


@WRITERS.register_module(".txt")
class Text(Writer):
    """Writes the caption and a line break, as tools for training image generators expect."""

    is_sidecar = True

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        path.write_bytes(_content(next(rows)["caption"]))


class Sidecars(ImageOutput):
    """Writes a job's sidecars: ``photo.txt`` beside ``photo.jpg``, or at the same place under ``folder``.

    Args:
        list_file: The file that lists the images, which no sidecar may replace.
    """

    def __init__(self, inputs: Inputs, folder: Path | None, overwrite: bool, list_file: str | None) -> None:
        self._folder, self._overwrite = folder, overwrite
        if folder:
            check_folder(folder, f"--sidecar {folder}")
            self._root = os.path.commonpath(list(inputs.folders))
        self._refused: dict[str, str] = {}
        self._written, self._kept = set[str](), set[str]()
        files_of = defaultdict[str, list[str]](list)
        for file in inputs.files:
            path = self.path(file)
            files_of[os.path.normcase(absolute(path))].append(file)
            try:
                check_folder(path.parent, str(path))
            except (ConfigError, OSError) as error:
                self._refused[file] = f"{str(error).rstrip('.')}. Give --sidecar another folder."
        if list_file:
            for file in files_of.get(os.path.normcase(absolute(list_file)), []):
                self._refused[file] = f"{file} has no sidecar: {list_file} is also an input. Rename that."
        for files in files_of.values():
            if len(set(map(absolute, files))) > 1:
                for file in files:
                    clash = f"{summarize(files, separator=' and ')} clash, as each would write {self.path(file)}"
                    self._refused[file] = f"{file} has no sidecar: {clash}. Rename one."

    def path(self, file: str) -> Path:
        image = self._folder / os.path.relpath(file, self._root) if self._folder else Path(file)
        return image.parent / f"{image.stem}.txt"

    def needs_caption(self, file: str, outdated: Sequence[Fields]) -> bool:
        if file in self._refused:
            raise DataError(self._refused[file])
        if self._overwrite or not os.path.lexists(self.path(file)) or self._holds(file, outdated):
            return True
        self._kept.add(file)
        return False

    def write(self, file: str, fields: Fields, outdated: Sequence[Fields], is_repeat: bool) -> None:
        if (is_repeat and self._holds(file, [fields])) or not self.needs_caption(file, outdated):
            return
        try:
            with atomic(self.path(file)) as partial:
                Text().write(partial, iter([{"image": file} | fields]))
        except OSError as error:
            raise DataError(f"{self.path(file)} was not written: {error.strerror}.") from error
        self._written.add(file)

    def summary(self) -> str:
        kept = f", and kept {len(self._kept)} that exist (see --overwrite)" if self._kept else ""
        return f"Wrote {len(self._written)} sidecars{kept}"

    def _holds(self, file: str, rows: Sequence[Fields]) -> bool:
        """Tell whether the sidecar is exactly one of these captions, and so is the job's own and not edited since."""
        path = self.path(file)
        return any(path.is_file() and path.read_bytes() == _content(row["caption"]) for row in rows)


def _content(caption: str) -> bytes:
    return f"{caption}\n".encode()
