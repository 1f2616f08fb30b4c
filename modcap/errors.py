"""Mistakes that a user can mend. The command line prints them without a traceback."""

import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec


class ModcapError(Exception):
    """Base of every error whose message names the place and the cure."""


class ConfigError(ModcapError):
    """A config, option or argument is wrong."""


class DataError(ModcapError):
    """Annotations, images, predictions or weights are missing or damaged."""


class ModelFolderError(ModcapError):
    """A model folder cannot be loaded."""


class ExportError(ModcapError):
    """A model cannot be written in the format that was asked for."""


class PluginError(ModcapError):
    """A plugin cannot be imported, or takes a name that is in use."""


class MissingExtraError(ConfigError):
    """A library of an extra is not installed."""


# The libraries that each extra brings, by their import names.
_EXTRAS = {
    "det": ("mmdet", "mmcv"),
    "geo": ("rasterio", "pyogrio", "shapely"),
    "heif": ("pillow_heif",),
    "hf": ("transformers", "peft"),
    "onnx": ("onnxruntime", "onnx", "onnx_ir", "onnxscript"),
    "openai": ("openai", "httpx2"),
    "parquet": ("pyarrow",),
    "raw": ("rawpy",),
    "serve": ("fastapi", "fastapi_offline", "python_multipart", "uvicorn"),
}


def require(extra: str, purpose: str) -> None:
    """Refuse ``purpose`` unless ``extra`` is installed, and say how to install it."""
    for library in _EXTRAS[extra]:
        # A library that is imported has been found, and looking again would cost each image a search.
        if sys.modules.get(library) is None and (library in sys.modules or find_spec(library) is None):
            raise MissingExtraError(f'{purpose} needs {library}. In modcap\'s folder, run: pip install ".[{extra}]"')


def suggest(name: str, known: Iterable[str]) -> str:
    """Give a sentence that offers the names nearest to ``name``, or all of them when none is near."""
    by_lowercase = {option.lower(): option for option in known}
    if near := get_close_matches(name.lower(), by_lowercase):
        return f"Did you mean {' or '.join(by_lowercase[option] for option in near)}?"
    if not by_lowercase:
        return "There are none to choose from."
    return f"Choose from: {summarize(sorted(by_lowercase.values()), 30)}."


def summarize(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few items into a text, and count the rest."""
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
