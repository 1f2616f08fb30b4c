"""Imports plugins, whether installed or single files, and hashes their code."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType
from typing import TypeVar

from modcap.errors import PluginError
from modcap.utils.console import log
from modcap.utils.files import content_digest, digest

C = TypeVar("C", bound=type)

GROUP = "modcap.plugins"


@cache
def import_installed() -> None:
    """Import every installed plugin. A broken one is named, and the others still load."""
    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except PluginError:
            raise
        except Exception as error:
            log(f'warning: plugin "{entry.name}" ({entry.value}) did not load: {type(error).__name__}: {error}')


def import_plugin(name: str | Path) -> None:
    """Import a ``.py`` file or a module, once however often it is named."""
    try:
        if str(name).endswith(".py"):
            _import_file(Path(name).resolve())
        else:
            importlib.import_module(str(name))
    except PluginError:
        raise
    except Exception as error:
        raise PluginError(f"plugin {name} did not load: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    if any(vars(module).get("__file__") == str(path) for module in list(sys.modules.values()) if module):
        return
    # The file's own name might be that of an installed module.
    name = f"modcap_file_{digest(str(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


class PlainRegistry:
    """A registry that needs no MMEngine, for the parts that captioning uses before it knows the model.

    Args:
        name: What its parts are called.
        locations: The modules that register modcap's own parts.
        supplied: The arguments that modcap gives a part's constructor.
    """

    def __init__(self, name: str, locations: Sequence[str] = (), supplied: Sequence[str] = ()) -> None:
        self.name, self.supplied, self._locations = name, supplied, locations
        self._parts: dict[str, type] = {}

    def register_module(self, name: str | None = None) -> Callable[[C], C]:
        """Give a decorator that registers a class under ``name``, or else under its own."""

        def register(part: C) -> C:
            own = self._parts if origin(part) == "modcap" else self.imported_parts()  # modcap's own are being imported.
            check_name_is_free(name or part.__name__, part, own, self.name)
            self._parts[name or part.__name__] = part
            return part

        return register

    def parts(self) -> dict[str, type]:
        """Give every registered part by name, installed plugins included."""
        import_installed()
        return self.imported_parts()

    def get(self, name: str) -> type | None:
        """Find a part. Installed plugins may import torch, so they are imported only if it is none of the others."""
        return self.imported_parts().get(name) or self.parts().get(name)

    def imported_parts(self) -> dict[str, type]:
        """Give modcap's own parts, and those of the plugins that have been imported so far."""
        for location in self._locations:
            importlib.import_module(location)
        return self._parts


def check_name_is_free(name: str, part: type, registered: Mapping[str, type], kind: str) -> None:
    if name in registered:
        raise PluginError(
            f'{origin(part)} and {origin(registered[name])} both register "{name}" among the {kind}. '
            "Rename one of them."
        )


def imported_files() -> list[str]:
    """List the one-file plugins that this process has imported."""
    return [str(module.__file__) for name, module in list(sys.modules.items()) if name.startswith("modcap_file_")]


def origin(part: type) -> str:
    """Say where a part comes from: ``modcap``, a plugin's package, or a plugin's file name."""
    package = part.__module__.partition(".")[0]
    if package.startswith("modcap_file_"):
        return Path(str(sys.modules[package].__file__)).name
    return package


def code_digests(part: type) -> dict[str, str]:
    """Hash each file of the plugin that defines ``part``, so that editing it or its helpers outdates what it made."""
    if part.__module__ == "__main__":  # A notebook has no file, and a script changes with every edit of its calls.
        methods = [value.__code__ for value in vars(part).values() if inspect.isfunction(value)]
        return {part.__name__: digest(list(map(_instructions, methods)))}
    own = Path(str(sys.modules[part.__module__.partition(".")[0]].__file__ or inspect.getfile(part)))
    if own.name == "__init__.py":
        files = list(own.parent.rglob("*.py"))
    elif own.parent.name in ("site-packages", "dist-packages"):
        files = [own]
    else:
        files = [own, *_modules_in(own.parent)]
    return {file.relative_to(own.parent).as_posix(): content_digest(file) for file in sorted(files)}


def _modules_in(folder: Path) -> list[Path]:
    """List the files in ``folder`` that some file there imports. That leaves out its configs and its scripts."""
    files = [file for file in folder.glob("*.py") if file.is_file()]
    lines = [line for file in files for line in file.read_text(encoding="utf-8", errors="replace").splitlines()]
    names = {name for line in lines if re.match(r"\s*(from|import) ", line) for name in re.findall(r"\w+", line)}
    in_packages = [
        file for name in names if (folder / name / "__init__.py").is_file() for file in (folder / name).rglob("*.py")
    ]
    return [*(file for file in files if file.stem in names), *in_packages]


def _instructions(code: CodeType) -> list[object]:
    """Give a function's bytecode, names and constants as JSON-like data that is the same in every process."""

    def plain(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _instructions(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return [code.co_code.hex(), code.co_names, list(map(plain, code.co_consts))]
