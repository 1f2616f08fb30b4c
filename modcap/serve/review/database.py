"""The review's SQLite file: its tables, its format version, and how it is opened."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from modcap.errors import DataError
from modcap.utils.cache import cache_entry, making
from modcap.utils.files import digest, locked

# To change the tables, raise this, add to `_MIGRATIONS`, and add a file to tests/serve/formats.
FORMAT_VERSION = 3
SAMPLED = "sampled:"  # Begins a fingerprint that format 1 stored, until its file is found and hashed again.
WHOLE = "whole:"  # Begins one of format 2, which covers the metadata too, likewise.
_APPLICATION_ID = int.from_bytes(b"mcap")

_FILES = """
CREATE TABLE files (            -- One content each. A file that changes gets a new row.
    id INTEGER PRIMARY KEY,
    path BLOB NOT NULL,         -- Where it was last seen: from the served folder, with forward slashes.
    stamp TEXT NOT NULL,        -- While the file there has this stamp, it has this content.
    fingerprint TEXT NOT NULL,  -- The SHA-256 of that content, less its metadata.
    replaces INTEGER REFERENCES files  -- The file with checks that had its name before it.
);
"""
# An image's captions are a JSON list, wherever a column can hold several.
_ITEMS_AND_CHANGES = """
CREATE TABLE items (            -- What is captioned: a whole image, a tile or a polygon.
    id INTEGER PRIMARY KEY,
    file INTEGER NOT NULL REFERENCES files,
    tile INTEGER NOT NULL,      -- A tile's side in pixels. For a whole image, it and the window are 0.
    x INTEGER NOT NULL, y INTEGER NOT NULL, width INTEGER NOT NULL, height INTEGER NOT NULL,
    polygon TEXT NOT NULL DEFAULT '',  -- A hash of its outline, as two polygons may have one window.
    place INTEGER,              -- In the order of names; NULL if it is not in the collection as last served.
    model TEXT,                 -- What made the next five; NULL while the item waits for its caption.
    caption TEXT, confidence REAL, unfamiliar INTEGER, alternatives TEXT, error TEXT,
    given TEXT,                 -- Its captions in the user's files, as they were last read.
    source TEXT,                -- The file that has them.
    source_error TEXT,          -- Why that file cannot be read.
    source_stamp TEXT,
    own TEXT,                   -- The captions of its last change.
    is_checked INTEGER NOT NULL DEFAULT 0,  -- A change to many items at once leaves them unchecked.
    seen TEXT,                  -- The `given` that `own` may replace.
    revision INTEGER NOT NULL DEFAULT 0,  -- The id of its last change.
    UNIQUE (file, tile, y, x, width, height, polygon)
);
CREATE INDEX items_by_place ON items (place);
CREATE TABLE changes (          -- What people did. Rows are only ever added.
    id INTEGER PRIMARY KEY,
    item INTEGER NOT NULL REFERENCES items,
    captions TEXT,              -- NULL takes the check back.
    is_checked INTEGER NOT NULL,
    given TEXT,                 -- What its file said then, or else the automatic caption that a batch edited.
    batch INTEGER REFERENCES batches,
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);
CREATE INDEX changes_by_item ON changes (item);
CREATE TABLE batches (          -- Changes to many items at once.
    id INTEGER PRIMARY KEY,
    description TEXT NOT NULL,
    is_undone INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE switches (name TEXT PRIMARY KEY, is_on INTEGER NOT NULL);
"""
_TABLES = f"""
{_FILES}
{_ITEMS_AND_CHANGES}
CREATE TABLE embeddings (
    item INTEGER NOT NULL REFERENCES items,
    model TEXT NOT NULL,
    vector BLOB NOT NULL,       -- Little-endian 16-bit floats.
    PRIMARY KEY (item, model)
);
PRAGMA application_id = {_APPLICATION_ID};
"""

# In format 1, a row of `files` was a name, whose content could change under its checks, and each change recorded the
# fingerprint that it was made for. A check for another content than its file's now moves to a row for that content.
_FROM_FORMAT_1 = f"""
CREATE TEMP TABLE old_files AS SELECT * FROM files;
CREATE TEMP TABLE misplaced AS
    SELECT items.id AS item, file, path, '{SAMPLED}' || changes.fingerprint AS fingerprint
    FROM items JOIN files ON files.id = file JOIN changes ON changes.id = revision
    WHERE checked IS NOT NULL AND changes.fingerprint != files.fingerprint;
DROP TABLE files;
{_FILES}
INSERT INTO files (id, path, stamp, fingerprint) SELECT id, path, stamp, '{SAMPLED}' || fingerprint FROM old_files;
INSERT INTO files (path, stamp, fingerprint) SELECT DISTINCT path, '', fingerprint FROM misplaced;
CREATE TEMP TABLE moves AS
    SELECT item, file AS old_file, files.id AS new_file FROM misplaced JOIN files USING (path, fingerprint);
UPDATE files SET replaces = new_file FROM moves WHERE files.id = old_file;
UPDATE items SET file = new_file, model = NULL, caption = NULL FROM moves WHERE items.id = item;
DELETE FROM embeddings WHERE item IN (SELECT item FROM moves);
"""
# In format 2, an item had one caption, and every change checked it or took the check back.
_KEPT = "id, file, tile, x, y, width, height, place, model, caption, confidence, unfamiliar, alternatives, error"
_FROM_FORMAT_2 = f"""
UPDATE files SET fingerprint = '{WHOLE}' || fingerprint WHERE fingerprint NOT LIKE '%:%';
CREATE TEMP TABLE old_items AS SELECT * FROM items;
CREATE TEMP TABLE old_changes AS SELECT * FROM changes;
DROP TABLE items;
DROP TABLE changes;
{_ITEMS_AND_CHANGES}
INSERT INTO items ({_KEPT}, own, is_checked, revision)
    SELECT {_KEPT}, iif(checked IS NULL, NULL, json_array(checked)), checked IS NOT NULL, revision FROM old_items;
INSERT INTO changes (id, item, captions, is_checked, time)
    SELECT id, item, iif(caption IS NULL, NULL, json_array(caption)), caption IS NOT NULL, time FROM old_changes;
"""
_MIGRATIONS = {1: _FROM_FORMAT_1, 2: _FROM_FORMAT_2}


class Database:
    """Holds one SQLite connection, which threads take in turn, and whose lock keeps a second server out.

    It has no write-ahead log, so that the one file holds every confirmed change, even after a kill.

    Args:
        home: Where the review belongs, if the file at ``path`` only holds it until ``move_home``.
    """

    def __init__(self, path: Path, home: Path | None = None) -> None:
        self.path, self.home = path, home or path
        self._lock, self._earlier_writes = threading.Lock(), 0
        with _named_errors(path), ExitStack() as on_failure:
            self._connection = on_failure.enter_context(closing(_connect(path)))
            self._prepare()
            on_failure.pop_all()

    def move_home(self) -> None:
        """Move the review to ``home``, unless it is there already. A review that has appeared there is not replaced."""
        with self._lock:
            if self.path == self.home:
                return
            with _named_errors(self.home), ExitStack() as on_failure:
                connection = on_failure.enter_context(closing(_connect(self.home)))
                if not _is_empty(connection):
                    raise DataError(f"{self.home} has appeared since this server began. Start it again to use that.")
                self._connection.backup(connection)
                on_failure.pop_all()
            left, left_path = self._connection, self.path
            self._connection, self.path, self._earlier_writes = connection, self.home, left.total_changes
            left.close()
            with suppress(OSError):  # It is then left for `modcap cache --clean`.
                left_path.unlink()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Give the connection for one transaction. When that ends, all of its changes are on the disk, or none."""
        with self._lock, _named_errors(self.path), self._connection:
            yield self._connection

    def select(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self.transaction() as connection:
            return connection.execute(query, values).fetchall()

    @property
    def writes(self) -> int:
        """A number that grows whenever a row is written."""
        with self._lock:
            return self._earlier_writes + self._connection.total_changes

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _prepare(self) -> None:
        connection = self._connection
        (owner,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if not owner and _is_empty(connection):
            self._make_current(_TABLES)
        elif owner != _APPLICATION_ID:
            raise DataError(f"{self.path} is another program's database. Name a new file with --db.")
        elif version > FORMAT_VERSION:
            raise DataError(f"{self.path} has format {version}, from a later modcap. Upgrade modcap to open it.")
        elif version < FORMAT_VERSION:
            self._make_current("".join(script for old, script in _MIGRATIONS.items() if old >= version))

    def _make_current(self, script: str) -> None:
        self._connection.executescript(f"BEGIN; {script} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")


@contextmanager
def open_database(home: Path, is_named: bool) -> Iterator[Database]:
    """Open the review that belongs at ``home``. Unless the user named that file, it is made at their first change.

    Until then the review holds only what files and models say, which can be made again, and so it lies in the cache.
    """
    if is_named or os.path.lexists(home):
        with closing(Database(home)) as database:
            yield database
        return
    if not os.access(home.parent, os.W_OK):
        raise DataError(f"{home.parent} cannot be written, so it cannot keep your checks. Name a file with --db.")
    entry = cache_entry("reviews", f"{digest(str(home))}.db")
    with making(entry.parent):
        entry.parent.mkdir(exist_ok=True)
        database = Database(entry, home)
    with closing(database), locked(entry):  # The lock keeps `modcap cache --clean` away.
        yield database


def _connect(path: Path) -> sqlite3.Connection:
    """Open a file, and hold its lock until the connection is closed."""
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(sqlite3.connect(path, timeout=1, check_same_thread=False)))
        connection.row_factory = sqlite3.Row
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; COMMIT;")
        on_failure.pop_all()
    return connection


def _is_empty(connection: sqlite3.Connection) -> bool:
    return not connection.execute("SELECT 1 FROM sqlite_master").fetchone()


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_BUSY":
            raise DataError(f"{path} is open in another server. Stop that one, or use its page.") from error
        if name in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise DataError(f"{path} is damaged, or is no database. Name another file with --db.") from error
        cure = "See that its folder has room and can be written, or name another place with --db."
        raise DataError(f"{path} was not written: {error}. {cure}") from error
