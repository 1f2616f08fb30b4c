"""Keeps the database up to date with the folder, whose files are told apart by their content, less its metadata.

A row of ``files`` stands for one content, and never for another. It takes whichever name that content has now, so
its checks follow it through renames and swaps. No check is ever deleted, even if its file has gone.
"""

import hashlib
import os
import re
import sqlite3
import threading
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modcap.data.images.digest import picture_digest
from modcap.data.images.picture import walk_images
from modcap.serve.review.database import SAMPLED, WHOLE
from modcap.serve.review.items import Item
from modcap.serve.review.parts import Part, Parts
from modcap.serve.review.store import WAITING, Store
from modcap.utils.console import log, track
from modcap.utils.files import digest

_BLOCKS, _BLOCK = 16, 4096
_UNREADABLE = "unreadable:"  # With its name, this is the fingerprint of a file that cannot be read.


def stamp(path: Path) -> str:
    """Give a text that changes whenever the file at ``path`` does. It is empty if there is no file.

    The size and the time of change are not enough, as the files of one archive often share both.
    """
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def natural_order(name: str) -> list[str | int]:
    """Give the key that sorts names as people do: in any letter case, a folder at a time, and 2 before 10."""
    parts = re.split(r"([0-9]+)", name.casefold().replace("/", "\0"))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def whole_hash(path: Path) -> str:
    """Give the fingerprint that format 2 of the database stored of a file."""
    with path.open("rb") as file:
        return WHOLE + hashlib.file_digest(file, "sha256").hexdigest()


class Sample(NamedTuple):
    """Holds what format 1 of the database stored of a file.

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


class File(NamedTuple):
    """An image in the folder. ``path`` is its name there."""

    path: bytes
    stamp: str
    fingerprint: str


class _FileRow(NamedTuple):
    """A row of the table ``files``."""

    id: int
    path: bytes
    stamp: str
    fingerprint: str
    has_checks: bool


class Scanner:
    """Makes the folder's images, or their tiles, the collection.

    Attributes:
        version: Changes whenever a scan finds other names or other contents.
        after_change: Is called after a scan that changed the database.
    """

    def __init__(self, store: Store, folder: Path, parts: Parts) -> None:
        self._store, self._folder, self._parts = store, folder, parts
        self._files: list[File] | None = None
        self._lock = threading.RLock()
        self.version = ""
        self.after_change: Callable[[], None] = lambda: None

    def scan(self) -> None:
        """Bring the collection up to date. Only the files whose stamps are new are read."""
        with self._lock:
            rows = self._rows()
            known = {(row.path, row.stamp): row.fingerprint for row in rows}
            paths = sorted(images_inside(self._folder), key=lambda path: natural_order(path.as_posix()))
            files = [self._file(path, known) for path in track(paths, "Reading images")]
            if files == self._files:
                return
            new_files = [file for file in files if known.get((file.path, file.stamp)) != file.fingerprint]
            rows = self._with_new_fingerprints(rows, new_files)
            parts = self._parts.cut(paths)
            with self._store.database.transaction() as connection:
                ids = _save_files(connection, rows, files)
                _place_items(connection, {ids[file]: parts[path] for file, path in zip(files, paths, strict=True)})
            self._files = files
            self._store.additions += 1
            self.version = digest([(os.fsdecode(file.path), file.fingerprint) for file in files])
        self.after_change()

    def is_unchanged(self, item: Item) -> bool:
        """Tell whether the file of the item's name is still the one that was scanned."""
        return stamp(self._folder / item.name) == item.stamp

    def current(self, id: int) -> Item | None:
        """Give the item as it is now, after a scan if its file was touched; or ``None`` if its picture has gone."""
        item = self._store.item(id)
        if item is None or self.is_unchanged(item):
            return item
        with self._lock:
            if self._store.item(id) == item:  # A page asks for 60 pictures at once, and one scan serves them all.
                self.scan()
        return self._store.item(id)

    def _rows(self) -> list[_FileRow]:
        query = """SELECT id, path, stamp, fingerprint, id IN (SELECT file FROM items WHERE own IS NOT NULL)
            FROM files ORDER BY path, id DESC"""
        return [_FileRow(*row) for row in self._store.database.select(query)]

    def _file(self, path: Path, known: dict[tuple[bytes, str], str]) -> File:
        name, now = os.fsencode(path.relative_to(self._folder).as_posix()), stamp(path)
        stored = known.get((name, now))
        if stored and not stored.startswith((_UNREADABLE, SAMPLED, WHOLE)):
            return File(name, now, stored)
        with suppress(OSError):  # Captioning will say what is wrong with it.
            if path.is_file():
                return File(name, now, picture_digest(path))
        return File(name, now, _UNREADABLE + name.hex())

    def _with_new_fingerprints(self, rows: list[_FileRow], new_files: list[File]) -> list[_FileRow]:
        """Give each row from an earlier format its file's fingerprint, if that file is surely among ``new_files``."""
        waiting: dict[str, list[_FileRow]] = defaultdict(list)
        for row in rows:
            if row.fingerprint.startswith((SAMPLED, WHOLE)):
                waiting[row.fingerprint].append(row)
        readable = {
            file: self._folder / os.fsdecode(file.path)
            for file in new_files
            if waiting and not file.fingerprint.startswith(_UNREADABLE)
        }
        found: dict[int, str] = {}
        if any(old.startswith(SAMPLED) for old in waiting):
            found |= _found_by_samples(waiting, readable)
        if any(old.startswith(WHOLE) for old in waiting):
            for file, path in readable.items():
                with suppress(OSError):
                    found |= {row.id: file.fingerprint for row in waiting[whole_hash(path)]}
        if not found:
            return rows
        with self._store.database.transaction() as connection:
            update = "UPDATE files SET fingerprint = ? WHERE id = ?"
            connection.executemany(update, [(new, id) for id, new in found.items()])
        return self._rows()


def _place_items(connection: sqlite3.Connection, parts: dict[int, list[Part]]) -> None:
    """Give the parts of each file their places in the collection. A tile that was found to have no data stays out."""
    connection.execute("UPDATE items SET place = NULL")
    items = ((file, *part) for file, own in parts.items() for part in own)
    connection.executemany(
        "INSERT INTO items (file, tile, x, y, width, height, polygon, place) VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (file, tile, y, x, width, height, polygon) DO UPDATE SET place = excluded.place "
        "WHERE model IS NULL OR caption IS NOT NULL OR error IS NOT NULL",
        ((*item, place) for place, item in enumerate(items)),
    )


def is_inside(path: Path, folder: Path) -> bool:
    """Tell whether ``path`` is in ``folder`` once links are followed. ``folder`` must be resolved already."""
    return os.path.realpath(path).startswith(os.path.join(folder, ""))  # noqa: PTH118 - far quicker, on many files.


def images_inside(folder: Path) -> Iterator[Path]:
    outside = 0
    for path in walk_images(folder, Counter()):
        if is_inside(path, folder):
            yield path
        else:
            outside += 1
    if outside:
        log(f"Passed over {outside:,} links to images outside {folder}.")


def _found_by_samples(waiting: dict[str, list[_FileRow]], paths: dict[File, Path]) -> dict[int, str]:
    """Give the new fingerprints of those rows of format 1 whose files are surely among ``paths``, by the rows' ids."""
    samples = {}
    for file, path in paths.items():
        with suppress(OSError):
            samples[file] = sample(path)
    found: dict[int, str] = {}
    for file, own in samples.items():
        for row in waiting[own.fingerprint]:
            if row.path == file.path and (own.is_distinctive or row.stamp == own.stamp):
                found[row.id] = file.fingerprint
    for file, own in samples.items():
        if own.is_distinctive:  # Then its rows under other names are its own too.
            for row in waiting.pop(own.fingerprint, []):
                found.setdefault(row.id, file.fingerprint)
    return found


def _save_files(connection: sqlite3.Connection, rows: Sequence[_FileRow], files: Sequence[File]) -> dict[File, int]:
    """Move each row to the file that has its content, add rows for the other files, and give every file's id."""
    matched = _match(rows, files)
    taken = {row.id for row in matched.values()}
    gone = {row.path: row.id for row in sorted(rows) if row.has_checks and row.id not in taken}
    ids = {}
    for file in files:
        row = matched.get(file)
        if row is None:
            insert = "INSERT INTO files (path, stamp, fingerprint, replaces) VALUES (?, ?, ?, ?) RETURNING id"
            (ids[file],) = connection.execute(insert, (*file, gone.get(file.path))).fetchone()
            continue
        ids[file] = row.id
        if (row.path, row.stamp) != (file.path, file.stamp):
            connection.execute("UPDATE files SET path = ?, stamp = ? WHERE id = ?", (file.path, file.stamp, row.id))
            # An error has the old name in it.
            connection.execute(f"UPDATE items SET {WAITING} WHERE file = ? AND error IS NOT NULL", [row.id])
    return ids


def _match(rows: Sequence[_FileRow], files: Sequence[File]) -> dict[File, _FileRow]:
    """Give files the rows that have their content. Among copies, rows with checks go first, and keep their names."""
    matched: dict[File, _FileRow] = {}

    def pair(candidates: Sequence[_FileRow], key: Callable[[File | _FileRow], Hashable]) -> None:
        taken = {row.id for row in matched.values()}
        free: dict[Hashable, deque[_FileRow]] = defaultdict(deque)
        for row in candidates:
            if row.id not in taken:
                free[key(row)].append(row)
        for file in files:
            if file not in matched and (fitting := free.get(key(file))):
                matched[file] = fitting.popleft()

    for candidates in ([row for row in rows if row.has_checks], rows):
        pair(candidates, lambda file: (file.fingerprint, file.path))
        pair(candidates, lambda file: file.fingerprint)
    return matched
