"""Loads the model that a name stands for: a folder, a short name, or a model on the Hugging Face Hub."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modcap.config.load import read_shipped
from modcap.data.images.rendering import Rendering
from modcap.downloads.resources import HubFile, fetch_all
from modcap.errors import ConfigError, ModelFolderError, suggest
from modcap.inference.backends.model import ModelBackend
from modcap.models.folder import ModelFolder, build_model
from modcap.models.pretrained import hub_commits, load_published_in_int8, pretrained_parts, to_device
from modcap.registry import VOCABULARIES
from modcap.utils.arguments import construct
from modcap.utils.devices import Compute, pick_device
from modcap.utils.files import digest, read_json

_ON_THE_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w./-]+))?")
_ComputeFor = Callable[[Mapping[str, Any]], Compute]  # It is given the model's config.


class ShortName(NamedTuple):
    """A published vision-language model that needs no training: a shipped config, with these options."""

    summary: str
    options: dict[str, Any]
    config: str = "vlm/general"


SHORT_NAMES = {
    "general": ShortName("One English sentence about a photograph. 0.5 GB.", {}),
    "general-fast": ShortName("The same model, faster on a CPU and less accurate.", {}, "vlm/general_fast"),
}


def load_model(name: str | Path, device: str | None, precision: str | None) -> ModelBackend:
    """Load a model onto a device, by default in its own precision. A folder that exists wins over a name."""
    chosen = pick_device("cpu" if precision == "int8" and device in (None, "auto") else device)

    def compute(config: Mapping[str, Any]) -> Compute:
        return Compute(chosen, precision or config.get("precision", "fp32"))

    if Path(name).expanduser().exists():
        return _from_folder(ModelFolder(name), compute)
    if short := SHORT_NAMES.get(str(name)):
        return _as_published(short.config, short.options, None, compute)
    if not (found := _ON_THE_HUB.fullmatch(str(name))):
        raise ModelFolderError(
            f"{name} is no model folder: it does not exist. Name a run's model/, a model on the Hub as hf:ORG/NAME, "
            f"or a short name. {suggest(str(name), SHORT_NAMES)}"
        )
    fetch_all([file := HubFile(found["repository"], "config.json", found["revision"])])
    config = read_json(file.fetch())
    if not isinstance(config, dict) or "format_version" not in config:
        return _as_published("vlm/published", {"weights": file.repository}, file.revision, compute)
    # No file comes from outside the folder.
    names = [Path(str(name)).name for name in config.get("files", ["model.safetensors", "vocabulary.json"])]
    fetch_all(HubFile(file.repository, name, file.revision) for name in names)
    return _from_folder(ModelFolder(file.fetch().parent), compute)


def _from_folder(folder: ModelFolder, compute_for: _ComputeFor) -> ModelBackend:
    if "search" not in folder.config:
        raise ModelFolderError(f"{folder.path} holds a {folder.config['model'].get('type')}, not a captioner.")
    rendering = construct(Rendering, folder.config.get("rendering", {}), "rendering")
    compute = compute_for(folder.config)
    model, search = to_device(folder.model(), compute, trains=False), folder.config["search"]
    detector, regression = folder.outlier_detector(), folder.regression()
    backend = ModelBackend(model, folder.vocabulary(), search, rendering, compute, detector, folder.path, regression)
    backend.ground_size = folder.ground_size()
    return backend


def _as_published(name: str, options: dict[str, Any], revision: str | None, compute_for: _ComputeFor) -> ModelBackend:
    """Load a vision-language model as it was published, to be asked and decoded as the shipped config ``name`` says."""
    revisions = {f"{part}.revision": revision for part in ("model.backbone", "model.decoder", "vocabulary")}
    config = read_shipped(name, options | revisions)
    compute = compute_for(config)
    vocabulary = VOCABULARIES.build(config["vocabulary"])
    try:
        model = build_model(config["model"], vocabulary)
    except ConfigError as error:
        raise ModelFolderError(re.sub(r"^model\.\w+: ", "", str(error))) from error
    parts = pretrained_parts(model).values()
    fetch_all([*vocabulary.downloads(), *(file for part in parts for file in part.downloads())])
    vocabulary.fit([])
    if compute.precision == "int8":
        for part in parts:
            load_published_in_int8(part)
        model.decoder.load_learned_prompt()
    else:
        for part in parts:
            part.load_pretrained()
        to_device(model, compute, trains=False)
    source = [config["model"], config["search"], list(map(hub_commits, parts))]
    if model.decoder.learned_tokens:
        source.append(model.decoder.offsets.tolist())
    return ModelBackend(model.eval(), vocabulary, config["search"], Rendering(), compute, None, digest(source))
