"""Makes flags from signatures. A parameter becomes a flag of its name, with its type, default and docstring."""

import inspect
import re
from argparse import SUPPRESS, Action, ArgumentTypeError
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from modcap.errors import ConfigError

_FLAGS = {"options": "--cfg-options"}  # As MMEngine's users know it.
# What the help calls a flag's value, where its type does not say.
_METAVARS = {
    "FILE": ("data", "output", "files_from", "per_image", "db", "captions", "keywords", "area", "polygons", "preview"),
    "DIR": ("images", "work_dir", "init_from", "sidecar", "show_attention"),
    "LENGTH": ("tile", "overlap"),
    "NAME": ("split", "metrics", "search", "device"),
    "COLUMN": ("group_by",),
    "ADDRESS": ("host",),
    "URL": ("endpoint",),
    "R,G,B": ("bands",),
    "LOW,HIGH": ("stretch",),
    "ROLE=NAME": ("columns", "prediction_columns"),
    "KEY=VALUE": ("options",),
}
_METAVARS_BY_TYPE = {int: "N", float: "X", str: "TEXT"}


class _PlainHelp(DefaultHelpFormatter):
    """Shows each flag's own words, and its default if that is a value. jsonargparse would add Python's types."""

    def _get_help_string(self, action: Action) -> str:
        text = action.help or ""
        if action.default is None or action.default is False or action.default in (SUPPRESS, ()):
            return text
        return f"{text} (default: %(default)s)"


class SignatureParser(ArgumentParser):
    """jsonargparse reads the signatures. Their flags are then spelt as a shell's users expect, and take no JSON."""

    def __init__(self, **settings: Any) -> None:
        self._parameters: dict[str, inspect.Parameter] = {}
        super().__init__(formatter_class=_PlainHelp, **settings)

    def add_signature(self, target: Callable[..., Any], skip: Collection[str]) -> list[str]:
        """Add the parameters of a function or a class that are not there yet, and give their names."""
        own = inspect.signature(target).parameters
        new = {name: parameter for name, parameter in own.items() if name not in {*skip, *self._parameters}}
        self._parameters |= new
        add = self.add_class_arguments if inspect.isclass(target) else self.add_function_arguments
        add(target, as_group=False, skip={name for name in own if name not in new})
        return list(new)

    def add_argument(self, *names: str, **given: Any) -> Any:
        if (parameter := self._parameters.get(names[0].removeprefix("--"))) is None:
            return super().add_argument(*names, **given)
        name, form = parameter.name, _argument_settings(parameter.annotation)
        form["help"] = re.sub(r"\s+", " ", (given["help"] or "").replace("``", ""))
        if parameter.kind is parameter.KEYWORD_ONLY:
            if "choices" not in form and form.get("action") != "store_true":
                named = (value for value, flags in _METAVARS.items() if name in flags)
                form["metavar"] = next(named, _METAVARS_BY_TYPE.get(form.get("type", str)))
                if form["help"].startswith("The folder"):  # One command's --output is a folder.
                    form["metavar"] = "DIR"
            form["required"] = parameter.default is parameter.empty
            default = None if form.get("action") == "extend" or form["required"] else parameter.default
            return super().add_argument(
                _FLAGS.get(name, f"--{name.replace('_', '-')}"), dest=name, default=default, **form
            )
        form.pop("action", None)
        if parameter.default is not parameter.empty:
            form.setdefault("nargs", "?")
        action = super().add_argument(name, **form)
        # With nargs="*", argparse would settle for no images when a flag follows the model, and refuse those after it.
        action.required = parameter.default is parameter.empty
        return action

    def arguments(self, parsed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Give the values of some flags as their parameters take them. One that was left out keeps its default."""
        values = {name: parsed[name] for name in names if parsed[name] is not None}
        for name in values.keys() & {"columns", "prediction_columns"}:
            values[name] = _named_columns(values[name], f"--{name.replace('_', '-')}")
        if "options" in values:
            from modcap.config.options import parse_options

            values["options"] = parse_options(values["options"])
        return values


def _argument_settings(annotation: Any) -> dict[str, Any]:
    """Say how a value of this type is typed on a command line, in the terms of ``add_argument``."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else [annotation]
    first, *others = (kind for kind in kinds if kind is not NoneType)
    if first is bool:
        return {"action": "store_true"}
    if get_origin(first) is Literal:
        return {"choices": get_args(first)}
    if get_origin(first) is Sequence and get_args(first)[0] in (int, float):
        return {"type": _numbers}
    if get_origin(first) in (Sequence, Mapping):
        return {"nargs": "+", "action": "extend"}
    if bool in others:  # The flag alone means True.
        return {"type": _path_or_flag, "nargs": "?", "const": True}
    return {"type": _path if first is Path else first}


def _path(text: str | Path) -> Path:
    return Path(text).expanduser()


def _path_or_flag(value: str | Path | bool) -> Path | bool:
    return value if isinstance(value, bool) else _path(value)


def _numbers(text: str | list[float]) -> list[float]:
    """Read ``4,3,2`` as a list. jsonargparse converts a value twice."""
    try:
        numbers = list(map(float, text.split(",") if isinstance(text, str) else text))
    except ValueError as error:
        raise ArgumentTypeError(f'expected numbers with commas between, not "{text}"') from error
    return [int(number) if number.is_integer() else number for number in numbers]


def _named_columns(pairs: list[str], flag: str) -> dict[str, str]:
    """Read ``["caption=text"]`` as ``{"caption": "text"}``."""
    columns = {}
    for pair in pairs:
        role, _, name = pair.partition("=")
        if not name:
            raise ConfigError(f'{flag} takes ROLE=NAME, such as caption=text, not "{pair}".')
        columns[role] = name
    return columns
