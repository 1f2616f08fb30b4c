"""Finding mmdet's checkpoints, and reading them without running what they pickle."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import safetensors.torch
import torch
import yaml
from torch import Tensor

from modcap.downloads import Download
from modcap.errors import ConfigError, DataError
from modcap.files import cache_dir
from modcap.models.backbones.mmdet_bridge import shipped_configs


def published_checkpoint(config: object) -> Download:
    """The checkpoint that mmdet's model zoo lists for one of its configs. The zoo gives no checksums."""
    index = shipped_configs() / Path(str(config)).parent / "metafile.yml" if isinstance(config, str) else None
    for model in yaml.safe_load(index.read_bytes())["Models"] if index and index.is_file() else []:
        if model.get("Config") == f"configs/{config}" and (address := model.get("Weights")):
            return Download(address, cache_dir() / "weights" / address.rpartition("/")[2])
    raise ConfigError("mmdet publishes no checkpoint for this detector. Set `weights` to a file, or to None.")


class _Inert:
    """Takes the place of each class and function in a checkpoint, such as MMEngine's training history."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
        with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (UnpicklingError, safetensors.SafetensorError, RuntimeError, ValueError, EOFError) as error:
        raise DataError(f"{path} is damaged, or cannot be read without running code from it.") from error
    return {name.removeprefix("module."): value for name, value in content.get("state_dict", content).items()}
