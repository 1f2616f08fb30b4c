"""An option is a dotted key with a value, which overrides a config."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml
from mmengine.config import DictAction

from modcap.errors import ConfigError

_NULLS = ("null", "Null", "NULL", "~")  # As JSON and YAML write None.
_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")


def parse_options(options: Sequence[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` pairs. A value is as in MMEngine, or a mapping such as ``{type: PMSA, num_heads: 4}``."""
    parsed = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise ConfigError(f'--cfg-options takes KEY=VALUE, not "{option}".')
        try:
            parsed[key] = _value(text)
        except (yaml.YAMLError, SyntaxError) as error:
            raise ConfigError(f"--cfg-options {key}: the brackets or quotes of {text} do not match.") from error
    return parsed


def _value(text: str) -> Any:
    text = text.strip()
    if text.startswith("dict("):
        raise ConfigError(f'--cfg-options: write a mapping as "{{type: PMSA, num_heads: 4}}", not as {text}.')
    if _QUOTED.fullmatch(text):
        # MMEngine documents key="[a,b]", and not every shell takes those quotes off.
        return _value(text[1:-1]) if text[1:].startswith(("[", "(")) else text[1:-1]
    if text.startswith(("{", "[")):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
        return _typed(yaml.compose(text, yaml.BaseLoader))
    if "," in text and (items := _items(text)) != [text]:
        return [_value(item) for item in items]
    if text.startswith("(") and text.endswith(")"):
        return tuple(_value(item) for item in _items(text[1:-1]))
    return _scalar(text)


def _items(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(rf"(?<!\w)(?:{_QUOTED.pattern})|.", text, re.DOTALL):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth:
        raise SyntaxError(text)
    if not items[-1].strip():
        items.pop()
    return [item.strip() for item in items]


def _typed(node: yaml.Node) -> Any:
    """Give the values inside brackets the types that they have outside. YAML's own take 1e-3 for text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed(item) for key, item in node.value}
    if isinstance(node, yaml.ScalarNode):
        is_quoted = bool(node.style)
        return node.value if is_quoted else _scalar(node.value or "null")
    return [_typed(item) for item in node.value]


def _scalar(text: str) -> Any:
    return None if text in _NULLS else DictAction._parse_int_float_bool(text)


def assign(config: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted ``key``, in which a number picks an item of a list."""
    parts = key.split(".")
    node: Any = config
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            place = int(part)
        elif not isinstance(node, dict):
            raise ConfigError(f'{key} cannot be set: {".".join(parts[:depth])} is {node!r}, which has no "{part}".')
        if depth == len(parts) - 1:
            node[place] = value
        else:
            if isinstance(node, dict) and node.get(place) is None:
                node[place] = {}
            node = node[place]
