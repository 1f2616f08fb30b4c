"""This module imports mmdet without its compiled operators, and reads untrusted configs and checkpoints safely."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pickle import Unpickler, UnpicklingError
from types import ModuleType
from typing import Any, BinaryIO
from zipfile import is_zipfile

import safetensors.torch
import torch
import yaml
from mmengine import ConfigDict, DefaultScope
from safetensors import SafetensorError
from torch import Tensor

from modcap.downloads.resources import Download
from modcap.errors import ConfigError, DataError, require
from modcap.utils.cache import cache_entry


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
    """Give the folder of the configs in mmdet's wheel."""
    require("det", "an mmdet detector")
    spec = find_spec("mmdet")
    assert spec and spec.origin
    return Path(spec.origin).parent / ".mim" / "configs"


@cache
def _import_mmdet() -> bool:
    """Import mmdet, and tell whether mmcv has its compiled operators."""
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
    """Build an mmdet detector, and refuse a config that names anything but mmdet's own parts."""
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
    """Give the types that a config may name. MMEngine imports any other, and mmcv passes an NMS's name to ``eval``."""
    from mmdet.registry import MODELS, TASK_UTILS

    parts = MODELS.parent.module_dict | MODELS.module_dict | TASK_UTILS.module_dict
    # A tracking part also evaluates an argument, and the language models download by name.
    plain = {name for name, part in parts.items() if not any(word in part.__module__ for word in ("track", "language"))}
    return plain | {"nms", "soft_nms", "RoIAlign", "RoIPool"}


def dataset_classes(dataset: Mapping[str, Any]) -> list[str]:
    """Give the names of the classes in the config of an mmdet dataset, or none if it does not say."""
    _import_mmdet()
    from mmdet import datasets

    own = getattr(getattr(datasets, str(dataset.get("type")), None), "METAINFO", {})
    names = (dataset.get("metainfo") or {}).get("classes") or own.get("classes") or []
    return [names] if isinstance(names, str) else list(names)  # ("cat") is a usual slip for ("cat",).


def published_checkpoint(config: object) -> Download:
    """Find the checkpoint that mmdet's model zoo lists for one of its configs. The zoo gives no checksums."""
    index = mmdet_configs() / Path(str(config)).parent / "metafile.yml" if isinstance(config, str) else None
    for model in yaml.safe_load(index.read_bytes())["Models"] if index and index.is_file() else []:
        if model.get("Config") == f"configs/{config}" and (address := model.get("Weights")):
            return Download(address, cache_entry("weights", address.rpartition("/")[2]))
    raise ConfigError("mmdet publishes no checkpoint for this detector. Set `weights` to a file, or to None.")


class _Inert:
    """Takes the place of each class and function in a checkpoint, such as MMEngine's training history."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _OldFormat(Unpickler):
    """Reads the format before PyTorch 1.6, which most of the zoo has and torch 2.16 no longer loads safely.

    A file is three pickles of header, one of the content, one that lists the storages, and then their bytes.
    """

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "OrderedDict": OrderedDict,
            "_rebuild_tensor_v2": lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset),
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "BoolStorage": torch.bool,
            "ByteStorage": torch.uint8,
            "IntStorage": torch.int32,
            "FloatStorage": torch.float32,
            "HalfStorage": torch.float16,
            "DoubleStorage": torch.float64,
            "LongStorage": torch.int64,
        }
        return known.get(name, _Inert)

    def persistent_load(self, storage: Any) -> Tensor:
        _, dtype, key, _, length, _ = storage
        return self.storages.setdefault(key, torch.empty(length, dtype=dtype))


def _read_old_format(path: Path) -> Any:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        *_, content, keys = (_OldFormat(file, storages).load() for _ in range(5))
        for key in keys:
            file.read(8)  # Its length again.
            if file.readinto(storages[key].numpy().data) != storages[key].nbytes:
                raise EOFError
    return content


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read a detector's weights from a safetensors or a torch file, without running code from it."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if is_zipfile(path):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
                content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            content = _read_old_format(path)
    except (UnpicklingError, SafetensorError, RuntimeError, ValueError, TypeError, LookupError, EOFError) as error:
        raise DataError(f"{path} is damaged, or cannot be read without running code from it.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} holds a whole pickled object, which is code. Save its state_dict().")
    return {name.removeprefix("module."): value for name, value in content.get("state_dict", content).items()}
