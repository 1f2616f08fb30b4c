"""Importing the code that registers parts: our own, installed plugins and single files."""

import importlib
import importlib.util
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from modcap.errors import PluginError
from modcap.utils.console import log
from modcap.utils.files import digest
from modcap.utils.imports import deferred_compiler

GROUP = "modcap.plugins"


@cache
def import_installed() -> None:
    """Import every installed plugin. A broken one is named, and the others still load."""
    for entry in entry_points(group=GROUP):
        try:
            with deferred_compiler():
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


def imported_files() -> list[str]:
    """The one-file plugins that this process has imported."""
    return [str(module.__file__) for name, module in list(sys.modules.items()) if name.startswith("modcap_file_")]


def origin(part: type) -> str:
    """Where a part comes from: ``modcap``, a plugin's package, or a plugin's file name."""
    package = part.__module__.partition(".")[0]
    if package.startswith("modcap_file_"):
        return Path(str(sys.modules[package].__file__)).name
    return package
