"""``Pretrained`` is the life cycle of a part whose weights were trained elsewhere. The helpers load those weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from modcap.downloads.resources import HubFile, Resource
from modcap.errors import DataError, summarize
from modcap.models.onnx.exporter import Trace
from modcap.models.onnx.runtime import Graph, int8_graphs
from modcap.utils.console import log
from modcap.utils.devices import Compute
from modcap.utils.files import content_digest

M = TypeVar("M", bound=nn.Module)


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
        runs_under_autocast: Whether it never turns autocast off. ``to_device`` may then round its frozen weights.
        graphs: In int8, the graph that it runs in place of each network of ``traces``. Otherwise there are none.
    """

    spec: dict[str, Any]
    loading_arguments: ClassVar[tuple[str, ...]] = ("weights",)
    runs_under_autocast: ClassVar[bool] = False
    graphs: Mapping[str, Graph] = {}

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

    def traces(self) -> dict[str, Trace]:
        """Describe the networks that become graphs in int8. A part that names none stays in fp32."""
        return {}

    def use_graphs(self, graphs: Mapping[str, Graph]) -> None:
        """Run these graphs from now on."""
        self.graphs = graphs


def load_published(part: Pretrained) -> dict[str, str]:
    """Load a part's pretrained weights, and give the commit that it got of each model on the Hub."""
    part.load_pretrained()
    return hub_commits(part)


def hub_commits(part: Pretrained) -> dict[str, str]:
    return {file.repository: file.commit() for file in part.downloads() if isinstance(file, HubFile)}


def load_published_in_int8(part: Pretrained) -> None:
    """Give a part the graphs of its pretrained weights. Once those are cached, the weights are never in memory."""
    traces, files = part.traces(), [content_digest(file.fetch()) for file in part.downloads()]
    part.use_graphs(int8_graphs(type(part).__name__, traces, files, part.load_pretrained))
    for trace in traces.values():
        trace.module.to("meta")  # Using weights that were never loaded is then an error.


def use_int8(model: nn.Module) -> None:
    """Make the pretrained parts of ``model`` run in int8. Their weights must be loaded, and must no longer change."""
    parts = [part for part in model.modules() if isinstance(part, Pretrained)]
    for part in parts:
        if not part.graphs and (traces := part.traces()):
            weights = [weights_digest(trace.module) for trace in traces.values()]
            part.use_graphs(int8_graphs(type(part).__name__, traces, weights))
    if not any(part.graphs for part in parts):
        log(f"This {type(model).__name__} has no network that int8 applies to, so it runs in fp32.")


def weights_digest(network: nn.Module) -> str:
    hasher = hashlib.sha256()
    for name, value in network.state_dict().items():
        hasher.update(name.encode())
        hasher.update(value.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def pretrained_parts(model: nn.Module) -> dict[str, Pretrained]:
    """Give a model's backbones and its other pretrained parts, each under its name in the model and in its config."""
    return {name: part for name, part in model.named_children() if isinstance(part, Pretrained)}


def to_device(model: M, compute: Compute, trains: bool) -> M:
    """Move a model whose frozen weights are loaded. If it never ``trains``, all its weights count as frozen.

    In 16 bits, a GPU gets the frozen linear layers of each part that ``runs_under_autocast`` already rounded. Autocast
    would round them for every product, so no result changes. The fp32 values stay on the CPU, and ``state_dict`` gives
    those, so that no saved model or cache key changes either.
    """
    if compute.precision == "int8" and not trains:
        use_int8(model)
    if compute.device.type == "cuda" and compute.precision != "fp32":
        for part in model.modules():
            if isinstance(part, Pretrained) and part.runs_under_autocast:
                _round_frozen_layers(part, compute, trains)
    return model.to(compute.device)


def _round_frozen_layers(part: nn.Module, compute: Compute, trains: bool) -> None:
    # Autocast leaves an embedding in fp32, and an output layer may be tied to one.
    embeddings = {id(layer.weight) for layer in part.modules() if isinstance(layer, nn.Embedding)}
    for layer in part.modules():
        if not isinstance(layer, nn.Linear) or id(layer.weight) in embeddings or full_weight(layer) is not None:
            continue
        if not (trains and layer.weight.requires_grad):
            layer._full_weight = layer.weight.data.cpu()  # It is no buffer, which would move with the layer.
            layer.weight.data = layer.weight.data.to(compute.device, compute.dtype)
            layer.register_state_dict_post_hook(_with_full_weight)


def full_weight(layer: nn.Module) -> Tensor | None:
    """Give the fp32 weight, on the CPU, of a layer that ``to_device`` has rounded; or ``None`` for any other layer."""
    return getattr(layer, "_full_weight", None)


def _with_full_weight(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[f"{prefix}weight"] = full_weight(layer)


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
