"""Finds modcap's folders, hashes files, and writes them without loss."""

import errno
import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from modcap.errors import DataError
from modcap.utils.console import log


def data_dir() -> Path:
    return Path(os.environ.get("MODCAP_DATA") or "data").expanduser().absolute()


def cache_dir() -> Path:
    return Path(os.environ.get("MODCAP_CACHE") or user_cache_path("modcap")).expanduser().absolute()


def typed_paths(name: str) -> list[Path]:
    """Give the paths that a user means by ``name``, which may have wildcards. A file of that very name wins.

    Windows leaves ``*`` and ``?`` to each program, and its "Copy as path" puts quotes around a path.
    """
    if os.path.lexists(name):
        return [Path(name)]
    name = name.strip()
    if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1]
    if os.path.lexists(name) or not ("*" in name or "?" in name):
        return [Path(name)]
    # Square brackets are common in folders' names, and are no wildcard on Windows.
    matches = glob.glob(name.replace("[", "[[]"), recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern.
    return sorted(map(Path, matches)) or [Path(name)]


def remove(path: Path) -> None:
    """Delete a file or a folder. Of a link, only the link is deleted."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def move_into(source: Path, target: Path) -> None:
    """Move a file or a folder to ``target``. Where both are folders, what only ``target`` has stays there."""
    if source.is_dir() and target.is_dir():
        # These two files mark a model and a run as whole, so they go last.
        for child in sorted(source.iterdir(), key=lambda child: child.name in ("config.json", "metrics.json")):
            move_into(child, target / child.name)
        source.rmdir()
    else:
        source.replace(target)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Give a temporary name for a file or a new folder, which becomes ``target`` once it is whole.

    If ``target`` is a link, what it leads to is replaced. A file that is replaced keeps its mode.
    """
    target = Path(os.path.realpath(target)) if target.is_symlink() else target
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{target.name}")
    remove(partial)
    try:
        yield partial
        if target.is_file():
            with suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DataError(f"{target} was not written: {error.strerror}. Nothing else is lost; make room.") from error
        raise
    finally:
        remove(partial)


def lock_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one process at a time make ``path``. The lock ends with its process, however that ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file(path))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log(f"Waiting for another process that is making {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        message = f"{path} is JSON that is nested too deeply to read. Check that it is the right file."
        raise DataError(message) from error


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def digest(value: Any) -> str:
    """Hash JSON-like data to 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def content_digest(path: Path) -> str:
    """Hash the bytes of a file or a folder, wherever it lies."""
    if path.is_dir():
        return digest([(child.name, content_digest(child)) for child in sorted(path.iterdir())])
    status = path.stat()
    return _file_digest(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


@cache
def _file_digest(path: str, *stamp: int) -> str:
    """Hash a file once for each ``stamp``, which changes when the file is written or another takes its name."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
