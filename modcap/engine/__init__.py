"""The engine turns a stage into a scored run: it plans the stage, trains its task, and fills the run's folder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modcap.data.batches import Batches
    from modcap.engine.tasks.base import Task

__all__ = ["Batches", "Task"]

# They import torch, which `modcap train --help` should not wait for.
_MODULES = {"Batches": "modcap.data.batches", "Task": "modcap.engine.tasks.base"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'modcap.engine' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
