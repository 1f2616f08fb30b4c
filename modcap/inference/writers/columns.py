"""Turns a field's plain values into a typed column, for the formats that have types."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np


class Column(NamedTuple):
    """Holds a field's ``values``, and marks its ``nulls`` and those of its times that are ``in_utc``."""

    values: np.ndarray
    nulls: np.ndarray
    in_utc: np.ndarray


def typed_column(values: list[Any], dtype: str | None = None) -> Column:
    """Give a column of this NumPy type, or else of its values' type. Dates and times are given as ISO 8601 text."""
    nulls, in_utc = np.array([value is None for value in values]), np.zeros(len(values), bool)
    if dtype is None and (nulls.all() or any(isinstance(value, str) for value in values)):
        dtype = "object"
    if dtype == "object":
        return Column(np.array(values, object), nulls, in_utc)
    if dtype and dtype.startswith("datetime64"):
        times = [None if value is None else datetime.fromisoformat(value) for value in values]
        in_utc = np.array([bool(time and time.tzinfo) for time in times])
        return Column(np.array(list(map(_without_zone, times)), dtype), nulls, in_utc)
    return Column(np.array([False if value is None else value for value in values], dtype), nulls, in_utc)


def _without_zone(time: datetime | None) -> datetime | None:
    """Convert a time that has a zone to UTC, the only one that a GeoPackage allows. NumPy takes none."""
    return time.astimezone(UTC).replace(tzinfo=None) if time and time.tzinfo else time
