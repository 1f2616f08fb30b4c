"""A job's record of its captions so far, from which it resumes and from which its output is written."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from modcap.data.images.digest import picture_digest
from modcap.errors import DataError
from modcap.inference.inputs import absolute

# An exclusive lock keeps a second job out, and lets the write-ahead log work on a network drive.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS notes (name PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS captions (path, stamp, y, x, fields, PRIMARY KEY (path, stamp, y, x));
CREATE TABLE IF NOT EXISTS pictures (path, stamp, digest, PRIMARY KEY (path, stamp));
COMMIT;
"""


class Entry(NamedTuple):
    """Names what gets one caption: a file, its tile with this corner, or its feature whose id stands as ``top``."""

    file: str
    left: int = 0
    top: int = 0

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Entry":
        """Give the entry of a row of the output."""
        if "feature" in row:
            return cls(row["image"], top=row["feature"])
        return cls(row["image"], row.get("left", 0), row.get("top", 0))


Fields = dict[str, Any]  # A row of the output, less its `image`.


class JournalNotWrittenError(DataError):
    """The journal's folder is full or read-only."""

    def __init__(self, path: Path | None, reason: object) -> None:
        cure = "See that its folder has room and can be written, then add --resume."
        super().__init__(f"the job's journal {path} was not written: {reason}. {cure}")


class Journal:
    """Keeps captions in SQLite, each with its file's size and time of change. A caption counts while those hold.

    A file that is captioned whole also has its picture's digest, so that its caption outlasts a change of its metadata.
    With no ``path``, the journal is kept in memory.
    """

    def __init__(self, path: Path | None, files: Iterable[str]) -> None:
        self.path = path
        with self._named_errors():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path or ":memory:", timeout=1)
            self._database.executescript(_SETUP)
        # Taken before any file is read, so that one which changes during the job is redone by the next.
        self._stamps = {file: _stamp(file) for file in files}

    def move_to_memory(self) -> None:
        """Go on without the file, and without the captions in it."""
        self._database.close()
        self.path, self._database = None, sqlite3.connect(":memory:")
        self._database.executescript(_SETUP)

    def close(self) -> None:
        self._database.close()

    def note(self, name: str, default: Any = None) -> Any:
        """Give what ``set_notes`` stored under ``name``."""
        found = self._select("SELECT value FROM notes WHERE name = ?", name)
        return next(found, default)

    def set_notes(self, **notes: Any) -> None:
        with self._named_errors(), self._database:
            pairs = [(name, json.dumps(value)) for name, value in notes.items()]
            self._database.executemany("REPLACE INTO notes VALUES (?, ?)", pairs)

    def clear(self) -> None:
        """Forget every caption."""
        with self._named_errors(), self._database:
            self._database.execute("DELETE FROM captions")
            self._database.execute("DELETE FROM pictures")

    def is_empty(self) -> bool:
        return not any(self._select("SELECT fields FROM captions LIMIT 1"))

    def add(self, captions: Sequence[tuple[Entry, Fields]]) -> None:
        """Store captions in one transaction, so that a kill keeps all of them or none."""
        rows = [(*self._key(file), top, left, json.dumps(fields)) for (file, left, top), fields in captions]
        whole_files = [entry.file for entry, fields in captions if not fields.keys() & {"left", "feature"}]
        pictures = [(*self._key(file), digest) for file in whole_files if (digest := self._digest(file))]
        with self._named_errors(), self._database:
            self._database.executemany("REPLACE INTO captions VALUES (?, ?, ?, ?, ?)", rows)
            self._database.executemany("REPLACE INTO pictures VALUES (?, ?, ?)", pictures)

    def follow_metadata_changes(self) -> None:
        """Let captions count again for the files that have been written to, and still have the same picture."""
        with self._named_errors(), self._database:
            for file in self._stamps:
                path, stamp = self._key(file)
                known = dict(self._database.execute("SELECT digest, stamp FROM pictures WHERE path = ?", [path]))
                if known and stamp not in known.values() and (before := known.get(self._digest(file))):
                    for table in ("captions", "pictures"):
                        update = f"UPDATE OR REPLACE {table} SET stamp = ? WHERE path = ? AND stamp = ?"
                        self._database.execute(update, (stamp, path, before))

    def captions(self, file: str) -> Iterator[Fields]:
        """Give the captions of ``file`` as it is now, with its tiles in reading order."""
        return self._select("SELECT fields FROM captions WHERE path = ? AND stamp = ? ORDER BY y, x", *self._key(file))

    def outdated(self, file: str) -> Iterator[Fields]:
        """Give the captions that ``file`` had before it changed."""
        return self._select("SELECT fields FROM captions WHERE path = ? AND stamp != ?", *self._key(file))

    def _digest(self, file: str) -> str | None:
        """Hash a file's picture, unless the file has changed since the job began."""
        with suppress(OSError):
            if Path(file).is_file():
                digest = picture_digest(Path(file))
                return digest if _stamp(file) == self._stamps[file] else None
        return None

    def _key(self, file: str) -> tuple[bytes, str]:
        return os.fsencode(absolute(file)), self._stamps[file]

    def _select(self, query: str, *values: object) -> Iterator[Any]:
        with self._named_errors():
            for (value,) in self._database.execute(query, values):
                yield json.loads(value)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise DataError(f"another job is writing {self.path}. Wait for it, or write elsewhere.") from error
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise DataError(f"the job's journal {self.path} is damaged. Delete it, and start again.") from error
            raise JournalNotWrittenError(self.path, error) from error
        except OSError as error:
            raise JournalNotWrittenError(self.path, error.strerror) from error


def _stamp(file: str) -> str:
    try:
        status = Path(file).stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"
