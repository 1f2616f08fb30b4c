"""Importing mmdet with no compiler, and building its detectors from configs that nobody has vouched for."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from mmengine import ConfigDict, DefaultScope
from torch import Tensor

from modcap.errors import ConfigError, require


class _Operators(ModuleType):
    """Stands in for mmcv's compiled operators. torchvision has the one that two-stage detectors call."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        from torchvision.ops import nms

        return nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> None:
            raise ConfigError(f"this detector needs mmcv's compiled operator {name}. Install the full mmcv.")

        return missing


def mmdet_configs() -> Path:
    """The configs in mmdet's wheel."""
    require("det", "an mmdet detector")
    spec = find_spec("mmdet")
    assert spec and spec.origin
    return Path(spec.origin).parent / ".mim" / "configs"


@cache
def _import_mmdet() -> bool:
    """Whether the compiled operators are there."""
    require("det", "an mmdet detector")
    try:
        compiled = find_spec("mmcv._ext") is not None
    except ImportError as error:
        raise ConfigError(
            f"mmcv cannot be imported: {error}. On a machine with no display libraries, run: "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error
    if not compiled:
        sys.modules["mmcv._ext"] = _Operators("mmcv._ext")
    try:
        import mmdet.models  # noqa: F401
    except AssertionError as error:  # mmdet asserts the versions of mmcv and MMEngine as it is imported.
        raise ConfigError(f'mmdet refuses to start: {error} In modcap\'s folder, run: pip install ".[det]"') from error
    finally:
        if not compiled:
            del sys.modules["mmcv._ext"]  # mmcv's operators keep it, and MMEngine must not take it for the real one.
    return compiled


def build_detector(spec: Mapping[str, Any]) -> Any:
    compiled = _import_mmdet()
    from mmcv.ops import RoIAlign
    from mmdet.registry import MODELS

    if unknown := set(_names(spec)) - _safe_names():
        raise ValueError(f"the detector names {', '.join(sorted(unknown))}, which is not one of mmdet's own parts.")
    with DefaultScope.overwrite_default_scope("mmdet"):
        detector = MODELS.build(ConfigDict(spec))
    for module in detector.modules():
        if isinstance(module, RoIAlign) and not compiled:
            module.use_torchvision = True
    return detector


def _names(spec: Any) -> Iterator[str]:
    if isinstance(spec, Mapping):
        yield from (str(spec[key]) for key in ("type", "_scope_") if key in spec)
        spec = [value for key, value in spec.items() if key != "init_cfg"]
    if isinstance(spec, list | tuple):
        for item in spec:
            yield from _names(item)


def _safe_names() -> set[str]:
    """MMEngine imports any other name as a module, and mmcv passes the name of an NMS to ``eval``."""
    from mmdet.registry import MODELS, TASK_UTILS

    parts = MODELS.parent.module_dict | MODELS.module_dict | TASK_UTILS.module_dict
    # A tracking part also evaluates an argument, and the language models download by name.
    plain = {name for name, part in parts.items() if not any(word in part.__module__ for word in ("track", "language"))}
    return plain | {"nms", "soft_nms", "RoIAlign", "RoIPool"}
