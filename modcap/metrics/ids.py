"""Which of the references' images a prediction means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from modcap.data.names import NameIndex, name_parts
from modcap.data.records import Record, folded


def match_ids(keys: Iterable[str], records: Sequence[Record]) -> dict[str, Sequence[str]]:
    """For each key, the ids of the records that it could mean: one if all is well.

    A number may be one image's id and another's file name, so the first rule that fits every key reads them all.
    """
    keys = list(keys)
    if {str(record.id) for record in records}.issuperset(keys):  # The first rule needs no index, which is large.
        return {key: [key] for key in keys}
    index = _Index(records)
    for rule in (index.names.find, index.by_number):
        meant = {key: rule(key) for key in keys}
        if all(len(ids) == 1 for ids in meant.values()):
            return meant
    return {key: index.by_any_rule(key) for key in keys}


def image_name(record: Record) -> str:
    """Return the fullest name of a record's image. In a run's ``references.json``, only the id has its folders."""
    own, in_id = name_parts(str(record.image)), name_parts(str(record.id))
    if len(own) == 1 and len(in_id) > 1 and folded(in_id[-1]) in (folded(own[0]), folded(record.image.stem)):
        return "/".join([*in_id[:-1], *own])
    return record.image.as_posix()


class _Index:
    """The records' ids, under each spelling that a prediction may use."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.ids = {str(record.id) for record in records}
        self.names = NameIndex(dict.fromkeys((image_name(record), str(record.id)) for record in records))
        self.numbers: dict[str | None, list[str]] = defaultdict(list)
        for key in sorted(self.ids):
            if number := _number(key):
                self.numbers[number].append(key)
        self.has_numeric_ids = any(isinstance(record.id, int) for record in records)

    def by_number(self, key: str) -> Sequence[str]:
        return self.numbers.get(_number(key), ())

    def by_any_rule(self, key: str) -> Sequence[str]:
        if key in self.ids:
            return [key]
        if self.has_numeric_ids and _number(key):
            return self.by_number(key)
        return self.names.find(key) or self.by_number(key) or self.names.find(_number(key) or key, loose=True)


def _number(key: str) -> str | None:
    """``"7"`` for ``"7"``, ``"007"`` and ``"7.0"``."""
    match = re.fullmatch(r"(\d+)(?:\.0+)?", key)
    return (match[1].lstrip("0") or "0") if match else None
