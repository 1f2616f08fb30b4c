"""Walks the nested dicts and lists of a config."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def is_spec(value: Any) -> bool:
    """Tell whether ``value`` is the config of a part: a dict with a ``type``."""
    return isinstance(value, Mapping) and "type" in value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested dicts and lists, with ``function(leaf)`` in place of each leaf."""
    if isinstance(value, Mapping):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def walk(value: Any) -> Iterator[Any]:
    """Give ``value``, then every dict, list and leaf inside it."""
    yield value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from walk(item)


def dotted_items(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Give each dotted key of nested dicts with its value. A list, or the config of a part, is one value."""
    if isinstance(value, dict) and not (path and is_spec(value)):
        for name, item in value.items():
            yield from dotted_items(item, f"{path}.{name}" if path else name)
    else:
        yield path, value


def paired_leaves(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """Give each leaf of ``first`` with the value at the same place in ``second``, where that has one."""
    if isinstance(first, Mapping):
        for name in first:
            if isinstance(second, Mapping) and name in second:
                yield from paired_leaves(first[name], second[name])
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        for items in zip(first, second, strict=False):
            yield from paired_leaves(*items)
    else:
        yield first, second
