"""Reads the review's items from its database, and writes their captions, changes and embeddings."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modcap.data.images.windows import Window
from modcap.errors import ModcapError
from modcap.inference.types import Caption
from modcap.serve.review.database import Database
from modcap.serve.review.items import Given, Item, Suggestion, automatic_captions

_CHUNK = 2000
WAITING = "model = NULL, caption = NULL, confidence = NULL, unfamiliar = NULL, alternatives = NULL, error = NULL"
# Selects the id of the item that stood in an item's place before its file changed, while that one's picture is gone.
_REPLACED = """
SELECT old.id FROM files AS new JOIN items AS old ON old.file = new.replaces
WHERE new.id = items.file AND old.place IS NULL AND (old.tile, old.y, old.x, old.width, old.height, old.polygon)
    = (items.tile, items.y, items.x, items.width, items.height, items.polygon)
"""
_EARLIER = f"(SELECT own FROM items AS earlier WHERE items.revision = 0 AND earlier.id = ({_REPLACED}))"
_UNSAVED = "own IS NOT NULL AND own IS NOT given"
_CONFLICT = f"{_UNSAVED} AND seen IS NOT given"
_ITEMS = f"""
SELECT items.*, path, stamp, fingerprint, {_EARLIER} AS earlier, {_CONFLICT} AS is_conflict
FROM items JOIN files ON files.id = file WHERE place IS NOT NULL
"""
_FILTERS = {
    "all": "1",
    "unchecked": "NOT is_checked",
    "checked": "is_checked",
    "failed": "error IS NOT NULL",
    "changed": f"file IN (SELECT id FROM files WHERE replaces IS NOT NULL) AND {_EARLIER} IS NOT NULL",
    "unsaved": _UNSAVED,
    "conflict": _CONFLICT,
    "given": "given IS NOT NULL",
    "waiting": "model IS NULL",
    "uncaptioned": "coalesce(own, given, caption) IS NULL",
}


class Summary(NamedTuple):
    """As much of an ``Item`` as it takes to find and order it."""

    id: int
    name: str
    captions: list[str]
    confidence: float | None
    unfamiliar: bool


class Location(NamedTuple):
    """Says which picture an item is."""

    id: int
    name: str
    window: Window | None


class Change(NamedTuple):
    """Gives an item captions of its own, or with none takes them back.

    Attributes:
        revision: The item's revision, as the person saw it.
        seen: What they saw its file say, which these captions may then replace. With ``None``, that stays as it was.
        automatic: The model's caption or the suggestion that these captions are an edit of, for an undo after saving.
    """

    item: int
    captions: list[str]
    is_checked: bool
    revision: int
    seen: list[str] | None = None
    automatic: str | None = None


class ConflictError(ModcapError):
    """The item was changed by someone else since it was read."""


class Store:
    """Reads and writes the collection's items.

    Attributes:
        model: Names the served model with its settings. It is empty if there is none.
        suggestions: By the item's id. They are made again from the checks, and so are not stored.
        additions: Counts the writes of items and of what models and files say of them, but not of people's changes.
    """

    def __init__(self, database: Database, model: str) -> None:
        self.database, self.model = database, model
        self.suggestions: dict[int, Suggestion | None] = {}
        self.additions = 0

    def reset_captions(self) -> None:
        """Mark each item that has no caption, or another model's, as waiting. With no model, all captions stay."""
        with self.database.transaction() as connection:
            if not self.model:
                connection.execute(f"UPDATE items SET {WAITING} WHERE error IS NOT NULL")
                return
            connection.execute(
                "DELETE FROM embeddings WHERE model IN (SELECT model FROM items WHERE model != ?)", [self.model]
            )
            connection.execute(f"UPDATE items SET {WAITING} WHERE model != ? OR caption IS NULL", [self.model])

    def hidden_checks(self) -> int:
        """Count the checks whose items are not in the collection."""
        return self.database.select("SELECT count(*) FROM items WHERE place IS NULL AND is_checked")[0][0]

    def item(self, id: int) -> Item | None:
        return next(iter(self.items([id])), None)

    def items(self, ids: Sequence[int]) -> list[Item]:
        """Give the items of those ``ids`` that are in the collection, in the order given."""
        rows = self.database.select(f"{_ITEMS} AND items.id IN (SELECT value FROM json_each(?))", json.dumps(ids))
        found = {row["id"]: self._item(row) for row in rows}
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
            "SELECT items.id, path, coalesce(own, given), caption, confidence, unfamiliar "
            f"FROM items JOIN files ON files.id = file WHERE {_where(shown, file)} ORDER BY place"
        )
        summaries = []
        for id, path, written, caption, confidence, unfamiliar in rows:
            captions = _loaded(written) or automatic_captions(caption, self.suggestions.get(id))
            summaries.append(Summary(id, os.fsdecode(path), captions, confidence, bool(unfamiliar)))
        return summaries

    def locations(self) -> list[Location]:
        query = "SELECT items.id, path, x, y, width, height FROM items JOIN files ON files.id = file"
        rows = self.database.select(f"{query} WHERE place IS NOT NULL ORDER BY place")
        return [Location(row["id"], os.fsdecode(row["path"]), _window(row)) for row in rows]

    def counts(self) -> dict[str, int]:
        """Count the items of each kind that can be shown."""
        columns = ", ".join(f'count(*) FILTER (WHERE {condition}) AS "{name}"' for name, condition in _FILTERS.items())
        return dict(self.database.select(f"SELECT {columns} FROM items WHERE +place IS NOT NULL")[0])

    def revision(self) -> int:
        """Give the number of the last change."""
        return self.database.select("SELECT coalesce(max(id), 0) FROM changes")[0][0]

    def repeats(self) -> tuple[int, int]:
        """Count the items that their files or the model have captioned, and how many different captions they have."""
        text = "coalesce(given, caption)"
        query = f"SELECT count({text}), count(DISTINCT {text}) FROM items WHERE +place IS NOT NULL"
        captioned, different = self.database.select(query)[0]
        return captioned, different

    def checks(self) -> dict[int, list[str]]:
        """Give the checked captions by their items' ids, the latest last."""
        query = "SELECT id, own FROM items WHERE +place IS NOT NULL AND is_checked ORDER BY revision"
        return {id: _loaded(own) for id, own in self.database.select(query)}

    def scenes(self) -> dict[int, str]:
        """Give the names of the files that are cut up, by their ids, in order."""
        rows = self.database.select(
            "SELECT file, path FROM items JOIN files ON files.id = file WHERE place IS NOT NULL AND width "
            "GROUP BY file ORDER BY min(place)"
        )
        return {id: os.fsdecode(path) for id, path in rows}

    def change(self, change: Change) -> Item:
        """Record a person's change.

        Raises:
            ConflictError: The item's revision is no longer the one that they saw.
        """
        self.database.move_home()
        with self.database.transaction() as connection:
            if not _record(connection, change):
                raise ConflictError("this caption was changed in another tab.")
            return self._item(connection.execute(f"{_ITEMS} AND items.id = ?", [change.item]).fetchone())

    def undo(self, id: int, change: int, revision: int) -> Item:
        """Give an item what it had before its ``change``. That is itself a change, which can be undone."""
        with self.database.transaction() as connection:
            captions, is_checked = _before(connection, id, change)
        return self.change(Change(id, captions, is_checked, revision))

    def change_many(self, changes: Sequence[Change], description: str) -> int:
        """Record changes as one batch, and count them. An item that was changed since it was seen stays as it is."""
        self.database.move_home()
        with self.database.transaction() as connection:
            batch = connection.execute("INSERT INTO batches (description) VALUES (?)", [description]).lastrowid
            return sum(_record(connection, change, batch) for change in changes)

    def last_batch(self) -> dict[str, Any] | None:
        """Give the ``id`` and ``description`` of the last batch, unless that was undone."""
        query = "SELECT id, description FROM batches WHERE id = (SELECT max(id) FROM batches) AND NOT is_undone"
        return next(map(dict, self.database.select(query)), None)

    def undo_many(self, batch: int) -> tuple[int, int]:
        """Undo a batch. Count the items that went back, and those that stay as they were changed again since."""
        with self.database.transaction() as connection:
            if not connection.execute(
                "UPDATE batches SET is_undone = 1 WHERE id = ? AND NOT is_undone", [batch]
            ).rowcount:
                raise ConflictError("that change has been undone already.")
            rows = connection.execute(
                "SELECT item, changes.id, revision, own IS captions AND items.is_checked = changes.is_checked "
                "FROM changes JOIN items ON items.id = item WHERE batch = ?",
                [batch],
            ).fetchall()
            undone = sum(
                _record(connection, Change(item, *_before(connection, item, change), revision))
                for item, change, revision, is_as_it_left_it in rows
                if is_as_it_left_it
            )
        return undone, len(rows) - undone

    def history(self, id: int) -> list[dict[str, Any]]:
        """Give an item's changes, newest first, with those of the picture that its file replaced."""
        query = f"""SELECT captions, given, time FROM changes
            WHERE item IN (?, (SELECT ({_REPLACED}) FROM items WHERE items.id = ?)) ORDER BY id DESC"""
        rows = self.database.select(query, id, id)
        return [
            {"captions": _loaded(captions), "given": _loaded(given), "time": time} for captions, given, time in rows
        ]

    def given(self, ids: Sequence[int]) -> dict[int, Given]:
        """Give what these items' files said when they were last read."""
        query = """SELECT items.id, given, source, source_error, source_stamp
            FROM json_each(?) CROSS JOIN items ON items.id = value"""
        return {row["id"]: _given(row) for row in self.database.select(query, json.dumps(ids))}

    def set_given(self, given: Mapping[int, Given]) -> None:
        """Store what these items' files say now."""
        own = {item.id: item.own for item in self.items(list(given))}
        updates = []
        for id, each in given.items():
            if each.is_workbook and sorted(each.captions) == sorted(own.get(id, [])):  # Its new rows go at its end.
                each = each._replace(captions=own.get(id, []))
            updates.append((_dumped(each.captions), each.source, each.error, each.stamp, id))
        with self.database.transaction() as connection:
            connection.executemany(
                "UPDATE items SET given = ?1, source = ?2, source_error = ?3, source_stamp = ?4, "
                "seen = iif(own IS ?1, ?1, seen) WHERE id = ?5",
                updates,
            )
        self.additions += bool(updates)

    def forget_given(self) -> None:
        """Forget what was read from a table that is no longer served."""
        with self.database.transaction() as connection:
            connection.execute(
                "UPDATE items SET given = NULL, source = NULL, seen = NULL "
                "WHERE place IS NOT NULL AND coalesce(source, seen) IS NOT NULL"
            )

    def mark_saved(self, items: Iterable[Item]) -> None:
        """Note that these captions were written, so that a change made meanwhile is no conflict with them."""
        with self.database.transaction() as connection:
            update = "UPDATE items SET given = ?1, seen = ?1, source_stamp = NULL WHERE id = ?2"
            connection.executemany(update, [(_dumped(item.own), item.id) for item in items])

    def is_on(self, switch: str) -> bool:
        """Tell whether one of the page's switches is on, as each is at first."""
        return not self.database.select("SELECT 1 FROM switches WHERE name = ? AND NOT is_on", switch)

    def switch(self, switch: str, is_on: bool) -> None:
        self.database.select("REPLACE INTO switches VALUES (?, ?)", switch, is_on)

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
        self.additions += 1

    def add_embeddings(self, model: str, vectors: Iterable[tuple[int, np.ndarray]]) -> None:
        with self.database.transaction() as connection:
            for id, vector in vectors:
                _add_embedding(connection, id, model, vector)
        self.additions += 1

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

    def _item(self, row: sqlite3.Row) -> Item:
        return Item(
            id=row["id"],
            file=row["file"],
            name=os.fsdecode(row["path"]),
            stamp=row["stamp"],
            fingerprint=row["fingerprint"],
            window=_window(row),
            polygon=row["polygon"],
            caption=row["caption"],
            confidence=row["confidence"],
            unfamiliar=bool(row["unfamiliar"]),
            alternatives=_loaded(row["alternatives"]),
            error=row["error"],
            given=_given(row),
            suggestion=None if row["is_checked"] else self.suggestions.get(row["id"]),
            own=_loaded(row["own"]),
            is_checked=bool(row["is_checked"]),
            is_conflict=bool(row["is_conflict"]),
            revision=row["revision"],
            earlier=_loaded(row["earlier"]),
        )


def _record(connection: sqlite3.Connection, change: Change, batch: int | None = None) -> bool:
    """Make a change, and tell whether the item still had the revision that it names."""
    lists = {
        "captions": _dumped(change.captions),
        "seen": _dumped(change.seen or []),
        "automatic": _dumped([change.automatic] if change.automatic else []),
    }
    values = change._asdict() | lists | {"has_seen": change.seen is not None, "batch": batch}
    added = connection.execute(
        "INSERT INTO changes (item, captions, is_checked, given, batch) "
        "SELECT id, :captions, :is_checked, coalesce(given, :automatic), :batch FROM items "
        "WHERE id = :item AND revision = :revision AND place IS NOT NULL",
        values,
    )
    if not added.rowcount:
        return False
    connection.execute(
        "UPDATE items SET own = :captions, is_checked = :is_checked, revision = :new, "
        "seen = iif(:has_seen, :seen, seen) WHERE id = :item",
        values | {"new": added.lastrowid},
    )
    return True


def _before(connection: sqlite3.Connection, item: int, change: int) -> tuple[list[str], bool]:
    """Give the captions of its own that an item had before a change, and whether they were checked."""
    query = "SELECT captions, is_checked FROM changes WHERE item = ? AND id < ? ORDER BY id DESC LIMIT 1"
    previous = connection.execute(query, (item, change)).fetchone()
    if previous and previous["captions"]:
        return _loaded(previous["captions"]), bool(previous["is_checked"])
    # It had none. If the change has since been saved to its file, only the change still has what it showed before.
    query = """SELECT changes.given FROM changes JOIN items ON items.id = item
        WHERE item = ? AND changes.id = ? AND items.given = captions AND items.given != changes.given"""
    replaced = connection.execute(query, (item, change)).fetchone()
    return _loaded(replaced and replaced["given"]), False


def _dumped(captions: list[str]) -> str | None:
    """Write a list as SQLite's ``json_array`` does, so that equal lists are equal texts."""
    return json.dumps(captions, ensure_ascii=False, separators=(",", ":")) if captions else None


def _loaded(text: str | None) -> list[str]:
    return json.loads(text) if text else []


def _given(row: sqlite3.Row) -> Given:
    return Given(_loaded(row["given"]), row["source"], row["source_error"], row["source_stamp"])


def _window(row: sqlite3.Row) -> Window | None:
    return Window(row["x"], row["y"], row["width"], row["height"]) if row["width"] else None


def _where(shown: str, file: int | None) -> str:
    return f"place IS NOT NULL AND {_FILTERS[shown]}" + ("" if file is None else f" AND file = {file:d}")


def _add_embedding(connection: sqlite3.Connection, id: int, model: str, vector: np.ndarray | None) -> None:
    if vector is not None:
        connection.execute("REPLACE INTO embeddings VALUES (?, ?, ?)", (id, model, vector.astype("<f2").tobytes()))
