"""``Pretrained`` is the life cycle of a part whose weights were trained elsewhere. The helpers load those weights."""

from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from modcap.downloads.resources import HubFile, Resource
from modcap.errors import DataError, summarize


class Pretrained(nn.Module):
    """Base of the parts that start from published weights, backbones among them.

    1. The constructor builds the architecture and loads nothing.
    2. Before any training, every file that ``downloads`` names is fetched.
    3. ``load_pretrained`` loads them, unless the weights come from an earlier model.
    4. The model folder stores ``portable_spec``, all the weights, and the commit of each file from the Hub.
    5. Opening that folder calls ``check_stored`` and the constructor, so it needs no network.

    Attributes:
        spec: The config that built it.
        loading_arguments: The arguments that only say where the weights come from.
    """

    spec: dict[str, Any]
    loading_arguments: ClassVar[tuple[str, ...]] = ("weights",)

    def downloads(self) -> list[Resource]:
        """List the files that ``load_pretrained`` needs."""
        return []

    def load_pretrained(self) -> None:
        """Load the weights that training starts from."""

    def portable_spec(self) -> dict[str, Any]:
        """Give the config that builds this architecture again on another machine."""
        return {key: value for key, value in self.spec.items() if key not in self.loading_arguments}

    @classmethod
    def check_stored(cls, spec: dict[str, Any]) -> None:
        """Raise ``ValueError`` for a model folder's config with which the constructor would run code."""


def load_published(part: Pretrained) -> dict[str, str]:
    """Load a part's pretrained weights, and give the commit that it got of each model on the Hub."""
    part.load_pretrained()
    return {file.repository: file.commit() for file in part.downloads() if isinstance(file, HubFile)}


def pretrained_parts(model: nn.Module) -> dict[str, Pretrained]:
    """Give a model's backbones and its other pretrained parts, each under its name in the model and in its config."""
    return {name: part for name, part in model.named_children() if isinstance(part, Pretrained)}


def from_pretrained(network_class: Any, folder: Path, name: str, **options: Any) -> Any:
    """Load the safetensors in ``folder``. ``transformers`` would give random values to any weights that they lack."""
    from transformers import logging

    logging.set_verbosity_error()  # It would list the weights of the model's other parts as unexpected.
    logging.disable_progress_bar()
    network, report = network_class.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise DataError(f"{name} lacks weights: {summarize(missing, 3)}. Choose another model.")
    return network
