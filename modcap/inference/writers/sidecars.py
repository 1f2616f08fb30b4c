"""Writes sidecars: a text file for each image, which holds its caption."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from modcap.errors import ConfigError, DataError, summarize
from modcap.inference.inputs import Inputs, absolute
from modcap.inference.writers.base import WRITERS, Row, Writer
from modcap.utils.files import atomic
from modcap.utils.overwriting import check_folder


@WRITERS.register_module(".txt")
class Text(Writer):
    """Writes the caption and a line break, as tools for training image generators expect."""

    is_sidecar = True

    def write(self, path: Path, rows: Iterator[Row]) -> None:
        path.write_bytes(_content(next(rows)["caption"]))


class Sidecars:
    """Writes a job's sidecars: ``photo.txt`` beside ``photo.jpg``, or at the same place under ``folder``.

    Args:
        list_file: The file that lists the images, which no sidecar may replace.

    Attributes:
        refused: Why some files can have no sidecar.
    """

    def __init__(self, inputs: Inputs, folder: Path | None, overwrite: bool, list_file: str | None) -> None:
        self._folder, self._overwrite = folder, overwrite
        if folder:
            check_folder(folder, f"--sidecar {folder}")
            self._root = os.path.commonpath(list(inputs.folders))
        self.refused: dict[str, str] = {}
        self._replaceable: set[str] = set()
        files_of = defaultdict[str, list[str]](list)
        for file in inputs.files:
            path = self.path(file)
            files_of[os.path.normcase(absolute(path))].append(file)
            try:
                check_folder(path.parent, str(path))
            except (ConfigError, OSError) as error:
                self.refused[file] = f"{str(error).rstrip('.')}. Give --sidecar another folder."
        if list_file:
            for file in files_of.get(os.path.normcase(absolute(list_file)), []):
                self.refused[file] = f"{file} has no sidecar: {list_file} is also an input. Rename that."
        for files in files_of.values():
            if len(set(map(absolute, files))) > 1:
                for file in files:
                    clash = f"{summarize(files, separator=' and ')} clash, as each would write {self.path(file)}"
                    self.refused[file] = f"{file} has no sidecar: {clash}. Rename one."

    def path(self, file: str) -> Path:
        image = self._folder / os.path.relpath(file, self._root) if self._folder else Path(file)
        return image.parent / f"{image.stem}.txt"

    def is_kept(self, file: str) -> bool:
        """Tell whether something is at the sidecar's path already, and must stay."""
        return not (self._overwrite or file in self._replaceable) and os.path.lexists(self.path(file))

    def allow_replacing(self, file: str) -> None:
        self._replaceable.add(file)

    def write(self, file: str, caption: str) -> None:
        try:
            with atomic(self.path(file)) as partial:
                Text().write(partial, iter([{"image": file, "caption": caption}]))
        except OSError as error:
            raise DataError(f"{self.path(file)} was not written: {error.strerror}.") from error

    def holds(self, file: str, captions: Iterable[str]) -> bool:
        """Tell whether the sidecar is exactly one of ``captions``, and so is the job's own and not edited since."""
        path = self.path(file)
        return any(path.is_file() and path.read_bytes() == _content(caption) for caption in captions)


def _content(caption: str) -> bytes:
    return f"{caption}\n".encode()
