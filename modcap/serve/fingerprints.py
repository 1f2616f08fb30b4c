"""Telling files apart by their content."""

import hashlib
import zlib
from pathlib import Path
from typing import NamedTuple

SAMPLED = "sampled:"  # Begins a fingerprint that format 1 stored, until its file is found and hashed whole.
_BLOCKS, _BLOCK = 16, 4096


def stamp(path: Path) -> str:
    """Give a text that changes whenever the file at ``path`` does. It is empty if there is no file.

    The size and the time of change are not enough, as the files of one archive often share both.
    """
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def fingerprint(path: Path) -> str:
    """Hash every byte of the file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Sample(NamedTuple):
    """What format 1 stored of a file.

    Attributes:
        stamp: Its size and time of change.
        fingerprint: A hash of its size and of 16 blocks spread through it.
        is_distinctive: Whether those blocks tell it from another picture. Blocks in a blank margin do not.
    """

    stamp: str
    fingerprint: str
    is_distinctive: bool


def sample(path: Path) -> Sample:
    """Describe a file as format 1 did."""
    status, blocks = path.stat(), b""
    with path.open("rb", buffering=0) as file:
        for start in range(0, status.st_size, max(_BLOCK, status.st_size // _BLOCKS)):
            file.seek(start)
            blocks += file.read(_BLOCK)
    hashed = hashlib.sha256(str(status.st_size).encode() + blocks).hexdigest()[:16]
    is_whole = len(blocks) == status.st_size
    is_varied = len(zlib.compress(blocks, 1)) > len(blocks) / 4
    return Sample(f"{status.st_size} {status.st_mtime_ns}", SAMPLED + hashed, is_whole or is_varied)
