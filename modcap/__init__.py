"""A plugin-based image-captioning toolkit on MMEngine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modcap.errors import ModcapError

if TYPE_CHECKING:
    from modcap.cleaning import cache
    from modcap.engine.api import train
    from modcap.exporting.api import export
    from modcap.inference.captioner import Captioner
    from modcap.metrics.evaluation import evaluate

__all__ = ["Captioner", "ModcapError", "cache", "evaluate", "export", "train"]
__version__ = "0.1.0"

# Importing torch takes seconds, which `modcap --help` should not pay, so these are imported on first use.
_MODULES = {
    "Captioner": "modcap.inference.captioner",
    "cache": "modcap.cleaning",
    "evaluate": "modcap.metrics.evaluation",
    "export": "modcap.exporting.api",
    "train": "modcap.engine.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'modcap' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
