"""Replaces a file that may be somebody's only copy, which asks more than ``atomic`` does for modcap's own outputs."""

import os
import secrets
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modcap.errors import DataError

Stamp = tuple[int, ...]
_PARTIAL = ".partial-modcap-"
_OWN_PARTIAL = _PARTIAL + secrets.token_hex(4)


def stamp(path: Path) -> Stamp:
    """Give numbers that change whenever the file does. There are none if it is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def check_replaceable(path: Path) -> None:
    """Refuse a file that its owner has locked, or that a new copy could not stand in for."""
    real = Path(os.path.realpath(path))
    if any(folder.suffix == ".photoslibrary" for folder in real.parents):
        raise DataError(f"{path} is in a library of Apple Photos, which only that may change. Export the photographs.")
    if not os.access(real.parent, os.W_OK | os.X_OK):
        raise DataError(f"{path} was not written: {real.parent} is no folder that you may write in.")
    if not os.path.lexists(path):
        return
    status = path.stat()
    if not (os.access(path, os.W_OK) and status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)):
        raise DataError(f"{path} is read-only, and is left as it is. Make it writable.")
    if status.st_nlink > 1:
        raise DataError(f"{path} has hard links, which would be parted from it. It is left as it is.")


@contextmanager
def replacing(path: Path, as_read: Stamp, keep_time: bool) -> Iterator[Path]:
    """Give a temporary name for a new copy, which replaces ``path`` once it is whole and on the disk.

    The copy gets the file's owner, mode and extended attributes. If ``path`` is a link, what it leads to is replaced.

    Args:
        as_read: The file's ``stamp`` when it was read. If it has changed since, it stays.
        keep_time: Whether the copy keeps the file's time of change.
    """
    real = Path(os.path.realpath(path))
    # With a name of its own, a second job cannot put this one's unfinished copy in place.
    partial = real.with_name(_OWN_PARTIAL + secrets.token_hex(4))
    try:
        partial.touch(0o600 if as_read else 0o666, exist_ok=False)
        if as_read and sys.platform == "darwin":  # There, Python does not copy Finder's tags.
            subprocess.run(["/bin/cp", "-p", real, partial], check=True)
        yield partial
        if as_read:
            _copy_attributes(real, partial, keep_time)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if stamp(real) != as_read:
            raise DataError(f"{path} was changed by another program meanwhile, and is left as it is. Try again.")
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(files: list[Path]) -> None:
    """Delete the unfinished copies that a kill left among ``files``."""
    for file in files:
        if file.name.startswith(_PARTIAL) and not file.name.startswith(_OWN_PARTIAL):
            with suppress(OSError):
                file.unlink()


def _copy_attributes(source: Path, copy: Path, keep_time: bool) -> None:
    old, new = source.stat(), copy.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(copy, old.st_uid, old.st_gid)
        except PermissionError as error:
            raise DataError(f"{source} is another user's, and would become yours. It is left as it is.") from error
    shutil.copystat(source, copy)
    if not keep_time:
        os.utime(copy)
