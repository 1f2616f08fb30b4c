"""Finds the files that a job is asked to caption."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from modcap.data.images.picture import PAIRED_RAW, SUFFIXES, walk_images
from modcap.data.images.raw import raw_pairs
from modcap.errors import ConfigError, DataError, summarize
from modcap.utils.console import log
from modcap.utils.files import typed_paths


class Inputs(NamedTuple):
    """A job's images.

    Attributes:
        files: The images' paths, in the order and the spelling that the output has.
        folders: The folders that were named, and those of the files that were named, as absolute paths.
    """

    files: list[str]
    folders: set[str]


def find_inputs(names: Sequence[str], files_from: str | None) -> Inputs:
    """Search the folders among ``names`` and the lines of ``files_from``, and say what was passed over."""
    if not names and not files_from:
        raise ConfigError("name the images or folders to caption before any --sidecar, or list them in --files-from.")
    inputs, passed_over = Inputs([], set()), Counter[str]()
    listed = _listed(files_from) if files_from else []
    for path in _paths([*names, *listed], passed_over):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir can raise, and that is one file's failure.
            found = list(map(str, walk_images(path, passed_over)))
            if not found and len(names) == 1 and not files_from:
                raise DataError(f"{path} holds no images. {_passed_over(passed_over)}".strip())
            inputs.files.extend(found or [str(path)])  # Among other inputs, an empty folder fails by name.
            inputs.folders.add(absolute(path))
        else:
            inputs.files.append(str(path))
            inputs.folders.add(absolute(path.parent))
    paired = raw_pairs(map(Path, inputs.files))  # As a wildcard or a list gives them.
    if paired:
        passed_over[PAIRED_RAW] += len(paired)
        inputs.files[:] = [file for file in inputs.files if Path(file) not in paired]
    if passed_over:
        log(_passed_over(passed_over))
    return inputs


def absolute(path: str | Path) -> str:
    """Give a path's absolute spelling, without asking the disk or following links."""
    return os.path.abspath(path)  # noqa: PTH100


def _paths(names: Sequence[str], passed_over: Counter[str]) -> Iterator[Path]:
    """Give the paths that ``names`` stand for. Of a wildcard's matches, only images and folders count."""
    for name in names:
        paths = typed_paths(name)
        if len(paths) > 1:
            wanted = {path for path in paths if path.suffix.lower() in SUFFIXES or path.is_dir()} or set(paths)
            passed_over.update(path.suffix.lower() or "with no extension" for path in paths if path not in wanted)
            paths = sorted(wanted)
        yield from paths


def _listed(source: str) -> list[str]:
    content = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    if b"\0" in content:
        raise DataError(f"--files-from {source}: expected UTF-8 text, with one path on each line. Save it as UTF-8.")
    names = [line.decode("utf-8-sig", "surrogateescape") for line in content.splitlines()]
    if not (names := [name for name in names if name.strip()]):
        raise DataError(f"--files-from {source} lists no files.")
    return names


def _passed_over(kinds: Counter[str]) -> str:
    counts = [f"{count:,} {kind}" for kind, count in kinds.most_common()]
    return f"Passed over what is no input: {summarize(counts, 20)}." if kinds else ""
