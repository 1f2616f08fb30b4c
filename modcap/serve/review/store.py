"""Reads the review's items from its database, and writes their captions, checks and embeddings."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from modcap.data.images.windows import Window
from modcap.errors import ModcapError
from modcap.inference.types import Caption
from modcap.serve.review.database import Database

_CHUNK = 2000
WAITING = "model = NULL, caption = NULL, confidence = NULL, unfamiliar = NULL, alternatives = NULL, error = NULL"
# Selects the id of the item that stood in an item's place before its file changed, while that one's picture is gone.
_REPLACED = """
SELECT old.id FROM files AS own JOIN items AS old ON old.file = own.replaces
WHERE own.id = items.file AND old.place IS NULL
AND (old.tile, old.y, old.x, old.width, old.height) = (items.tile, items.y, items.x, items.width, items.height)
"""
_EARLIER = f"(SELECT checked FROM items AS earlier WHERE items.revision = 0 AND earlier.id = ({_REPLACED}))"
_ITEMS = f"""
SELECT items.*, path, stamp, fingerprint, {_EARLIER} AS earlier
FROM items JOIN files ON files.id = file WHERE place IS NOT NULL
"""
_FILTERS = {
    "all": "1",
    "unchecked": "checked IS NULL",
    "checked": "checked IS NOT NULL",
    "failed": "error IS NOT NULL",
    "changed": f"file IN (SELECT id FROM files WHERE replaces IS NOT NULL) AND {_EARLIER} IS NOT NULL",
    "waiting": "model IS NULL",
    "captioned": "coalesce(checked, caption) IS NOT NULL",
}


class Item(NamedTuple):
    """An image or a tile, with its captions.

    Attributes:
        name: Its file's path from the served folder.
        stamp: That file's stamp when it was scanned.
        window: Its place in that file, if it is a tile.
        caption: The served model's caption; ``None`` while it waits, or if there is an ``error``.
        checked: The caption that a person wrote or accepted.
        revision: The number of its last change, which the next change must name.
        earlier: The checked caption of the picture that its file replaced, until the item has a change of its own.
    """

    id: int
    file: int
    name: str
    stamp: str
    fingerprint: str
    window: Window | None
    caption: str | None
    confidence: float | None
    unfamiliar: bool
    alternatives: list[str]
    error: str | None
    checked: str | None
    revision: int
    earlier: str | None


class Summary(NamedTuple):
    """As much of an ``Item`` as it takes to find and order it. ``text`` is the checked caption, or else the model's."""

    id: int
    name: str
    text: str
    confidence: float | None
    unfamiliar: bool


class ConflictError(ModcapError):
    """The item was changed by someone else since it was read."""


class Store:
    """Reads and writes the collection's items. ``model`` names the served model with its settings."""

    def __init__(self, database: Database, model: str) -> None:
        self.database, self.model = database, model

    def reset_captions(self) -> None:
        """Mark each item that has no caption, or another model's, as waiting for one."""
        with self.database.transaction() as connection:
            connection.execute(
                "DELETE FROM embeddings WHERE model IN (SELECT model FROM items WHERE model != ?)", [self.model]
            )
            connection.execute(f"UPDATE items SET {WAITING} WHERE model != ? OR caption IS NULL", [self.model])

    def hidden_checks(self) -> int:
        """Count the checks whose items are not in the collection."""
        return self.database.select("SELECT count(*) FROM items WHERE place IS NULL AND checked IS NOT NULL")[0][0]

    def item(self, id: int) -> Item | None:
        return next(iter(self.items([id])), None)

    def items(self, ids: Sequence[int]) -> list[Item]:
        """Give the items of those ``ids`` that are in the collection, in the order given."""
        rows = self.database.select(f"{_ITEMS} AND items.id IN (SELECT value FROM json_each(?))", json.dumps(ids))
        found = {row["id"]: _item(row) for row in rows}
        return [found[id] for id in ids if id in found]

    def each(self, ids: Sequence[int]) -> Iterator[Item]:
        """Give what ``items`` gives, but read a part at a time, so there may be any number."""
        for first in range(0, len(ids), _CHUNK):
            yield from self.items(ids[first : first + _CHUNK])

    def ids(self, shown: str = "all", file: int | None = None) -> list[int]:
        """Give the ids of the items that are ``shown``, in the order of names, and tiles in reading order."""
        query = f"SELECT id FROM items WHERE {_where(shown, file)} ORDER BY place"
        return [id for (id,) in self.database.select(query)]

    def summaries(self, shown: str, file: int | None) -> list[Summary]:
        rows = self.database.select(
            "SELECT items.id, path, coalesce(checked, caption, ''), confidence, unfamiliar "
            f"FROM items JOIN files ON files.id = file WHERE {_where(shown, file)} ORDER BY place"
        )
        return [Summary(id, os.fsdecode(path), text, sure, bool(far)) for id, path, text, sure, far in rows]

    def counts(self) -> dict[str, int]:
        """Count the items of each kind that can be shown, and give the latest ``revision``."""
        columns = ", ".join(f'count(*) FILTER (WHERE {condition}) AS "{name}"' for name, condition in _FILTERS.items())
        query = f"SELECT {columns}, coalesce(max(revision), 0) AS revision FROM items WHERE +place IS NOT NULL"
        return dict(self.database.select(query)[0])

    def files(self) -> dict[int, str]:
        """Give the names of the collection's files by their ids, in order."""
        rows = self.database.select(
            "SELECT file, path FROM items JOIN files ON files.id = file WHERE place IS NOT NULL "
            "GROUP BY file ORDER BY min(place)"
        )
        return {id: os.fsdecode(path) for id, path in rows}

    def check(self, id: int, caption: str | None, revision: int) -> Item:
        """Record a person's caption, or with ``None`` take the check back.

        Raises:
            ConflictError: The item's revision is no longer ``revision``.
        """
        with self.database.transaction() as connection:
            change = connection.execute(
                "INSERT INTO changes (item, caption) "
                "SELECT id, ? FROM items WHERE id = ? AND revision = ? AND place IS NOT NULL",
                (caption, id, revision),
            )
            if not change.rowcount:
                raise ConflictError("this caption was changed in another tab.")
            connection.execute(
                "UPDATE items SET checked = ?, revision = ? WHERE id = ?", (caption, change.lastrowid, id)
            )
            return _item(connection.execute(f"{_ITEMS} AND items.id = ?", [id]).fetchone())

    def history(self, id: int) -> list[dict[str, str | None]]:
        """Give an item's changes, newest first, with those of the picture that its file replaced."""
        query = f"""SELECT caption, time FROM changes
            WHERE item IN (?, (SELECT ({_REPLACED}) FROM items WHERE items.id = ?)) ORDER BY id DESC"""
        return list(map(dict, self.database.select(query, id, id)))

    def add_captions(self, results: Iterable[tuple[int, Caption | str | None]]) -> None:
        """Store each item's caption, or why it has none. ``None`` drops a tile with no data from the collection."""
        with self.database.transaction() as connection:
            for id, result in results:
                if result is None:
                    connection.execute("UPDATE items SET model = ?, place = NULL WHERE id = ?", (self.model, id))
                elif isinstance(result, str):
                    connection.execute("UPDATE items SET model = ?, error = ? WHERE id = ?", (self.model, result, id))
                else:
                    others = json.dumps([other.text for other in result.alternatives])
                    connection.execute(
                        "UPDATE items SET model = ?, caption = ?, confidence = ?, unfamiliar = ?, alternatives = ? "
                        "WHERE id = ?",
                        (self.model, result.text, result.confidence, result.unfamiliar, others, id),
                    )
                    _add_embedding(connection, id, self.model, result.embedding)

    def add_embeddings(self, model: str, vectors: Iterable[tuple[int, np.ndarray]]) -> None:
        with self.database.transaction() as connection:
            for id, vector in vectors:
                _add_embedding(connection, id, model, vector)

    def embedded(self, model: str) -> set[int]:
        return {id for (id,) in self.database.select("SELECT item FROM embeddings WHERE model = ?", model)}

    def embeddings(
        self, model: str, ids: Sequence[int], at_once: int = _CHUNK
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Give those of ``ids`` that ``model`` has embedded, with their vectors, a part at a time."""
        query = "SELECT item, vector FROM json_each(?) CROSS JOIN embeddings ON item = value AND model = ?"
        for first in range(0, len(ids), at_once):
            if rows := self.database.select(query, json.dumps(ids[first : first + at_once]), model):
                vectors = np.frombuffer(b"".join(vector for _, vector in rows), "<f2").reshape(len(rows), -1)
                yield [id for id, _ in rows], vectors.astype(np.float32)


def _where(shown: str, file: int | None) -> str:
    return f"place IS NOT NULL AND {_FILTERS[shown]}" + ("" if file is None else f" AND file = {file:d}")


def _add_embedding(connection: sqlite3.Connection, id: int, model: str, vector: np.ndarray | None) -> None:
    if vector is not None:
        connection.execute("REPLACE INTO embeddings VALUES (?, ?, ?)", (id, model, vector.astype("<f2").tobytes()))


def _item(row: sqlite3.Row) -> Item:
    return Item(
        id=row["id"],
        file=row["file"],
        name=os.fsdecode(row["path"]),
        stamp=row["stamp"],
        fingerprint=row["fingerprint"],
        window=Window(row["x"], row["y"], row["width"], row["height"]) if row["width"] else None,
        caption=row["caption"],
        confidence=row["confidence"],
        unfamiliar=bool(row["unfamiliar"]),
        alternatives=json.loads(row["alternatives"] or "[]"),
        error=row["error"],
        checked=row["checked"],
        revision=row["revision"],
        earlier=row["earlier"],
    )
