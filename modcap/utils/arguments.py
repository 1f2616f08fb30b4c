"""Calls a constructor with arguments from a config, so that every mistake is named."""

import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar

from modcap.errors import ConfigError, suggest

T = TypeVar("T")

_TORCH_MODULE = "torch.nn.modules.module"  # The constructor of nn.Module has **kwargs, and refuses them all.
_PLAIN_TYPES: dict[type, tuple[type, ...]] = {
    int: (int,),
    float: (int, float),
    bool: (bool,),
    str: (str,),
    NoneType: (NoneType,),
}


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Give the named parameters of ``target``, with those that a class's ``**kwargs`` pass to its base."""
    found: dict[str, inspect.Parameter] = {}
    for owner in getattr(target, "__mro__", [target]):
        if owner is object or owner.__module__ == _TORCH_MODULE:
            break
        own = inspect.signature(owner).parameters.values()
        found |= {p.name: p for p in own if p.name not in found and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def _takes_any_name(target: Callable[..., Any]) -> bool:
    """Tell whether ``**kwargs`` go somewhere other than a base class, so that their names cannot be known."""
    own, constructor = inspect.signature(target).parameters, getattr(target, "__init__", None)
    is_open = (
        any(p.kind is p.VAR_KEYWORD for p in own.values()) and getattr(constructor, "__module__", "") != _TORCH_MODULE
    )
    return is_open and parameters(target).keys() <= own.keys()


def check_keys(given: Iterable[str], known: Collection[str], where: str) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(f'{where}: nothing reads "{key}". {suggest(key, known)}')


def check_arguments(
    target: Callable[..., Any], arguments: Mapping[str, Any], where: str, also: Collection[str] = ()
) -> None:
    """Refuse names that neither ``target`` nor ``also`` has, and wrong values where the type is a plain one."""
    known = parameters(target)
    for name, value in arguments.items():
        if name not in known and (name in also or _takes_any_name(target)):
            continue
        if name not in known:
            raise ConfigError(f'{where}: {target.__name__} has no argument "{name}". {suggest(name, [*known, *also])}')
        annotation = known[name].annotation
        options = typing.get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        if typing.get_origin(annotation) is typing.Literal:
            if value not in (choices := typing.get_args(annotation)):
                raise ConfigError(f"{where}.{name}: {value!r} is no choice. {suggest(str(value), choices)}")
        elif all(o in _PLAIN_TYPES for o in options) and not any(isinstance(value, _PLAIN_TYPES[o]) for o in options):
            raise ConfigError(f"{where}.{name}: expected {inspect.formatannotation(annotation)}, not {value!r}.")


def construct(target: Callable[..., T], arguments: Mapping[str, Any], where: str, **context: Any) -> T:
    """Call ``target`` with ``arguments``, and with those items of ``context`` that it asks for."""
    check_arguments(target, arguments, where)
    known = parameters(target)
    arguments = {name: value for name, value in context.items() if name in known} | dict(arguments)
    own = inspect.signature(target).parameters
    required = [name for name, parameter in known.items() if name in own and parameter.default is parameter.empty]
    if missing := [name for name in required if name not in arguments]:
        raise ConfigError(f"{where}: {target.__name__} needs {' and '.join(missing)}.")
    try:
        return target(**arguments)
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from error
