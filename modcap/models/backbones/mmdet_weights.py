"""Finding mmdet's checkpoints, and reading them without running what they pickle."""

from collections import OrderedDict
from pathlib import Path
from pickle import Unpickler, UnpicklingError
from typing import Any, BinaryIO
from zipfile import is_zipfile

import safetensors.torch
import torch
import yaml
from safetensors import SafetensorError
from torch import Tensor

from modcap.downloads import Download
from modcap.errors import ConfigError, DataError
from modcap.models.backbones.mmdet_bridge import mmdet_configs
from modcap.utils.cache import cache_entry


def published_checkpoint(config: object) -> Download:
    """The checkpoint that mmdet's model zoo lists for one of its configs. The zoo gives no checksums."""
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
