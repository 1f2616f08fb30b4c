"""Loads the model that a name stands for: a folder, a short name, or a model on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from modcap.config.load import read_shipped
from modcap.data.images.rendering import Rendering
from modcap.downloads.resources import HubFile, fetch_all
from modcap.errors import ConfigError, ModelFolderError, suggest
from modcap.inference.backends.model import ModelBackend
from modcap.models.folder import ModelFolder, build_model
from modcap.models.pretrained import load_published, pretrained_parts, to_device
from modcap.registry import VOCABULARIES
from modcap.utils.arguments import construct
from modcap.utils.devices import Compute, pick_device
from modcap.utils.files import digest, read_json

_ON_THE_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w./-]+))?")


class ShortName(NamedTuple):
    """A published vision-language model that needs no training: the config ``vlm/general``, with these options."""

    summary: str
    options: dict[str, Any]


SHORT_NAMES = {
    "general": ShortName("One English sentence about a photograph. 0.5 GB.", {}),
    "general-fast": ShortName(
        "The same, faster, with half of an image's patches merged into others.", {"model.backbone.merged_share": 0.5}
    ),
}


def load_model(name: str | Path, device: str | None, precision: str) -> ModelBackend:
    """Load a model onto a device. A folder that exists wins over a name."""
    compute = Compute(pick_device(device), precision)
    if Path(name).expanduser().exists():
        return _from_folder(ModelFolder(name), compute)
    if short := SHORT_NAMES.get(str(name)):
        return _as_published(short.options, None, compute)
    if not (found := _ON_THE_HUB.fullmatch(str(name))):
        raise ModelFolderError(
            f"{name} is no model folder: it does not exist. Name a run's model/, a model on the Hub as hf:ORG/NAME, "
            f"or a short name. {suggest(str(name), SHORT_NAMES)}"
        )
    fetch_all([file := HubFile(found["repository"], "config.json", found["revision"])])
    config = read_json(file.fetch())
    if not isinstance(config, dict) or "format_version" not in config:
        return _as_published({"weights": file.repository}, file.revision, compute)
    # No file comes from outside the folder.
    names = [Path(str(name)).name for name in config.get("files", ["model.safetensors", "vocabulary.json"])]
    fetch_all(HubFile(file.repository, name, file.revision) for name in names)
    return _from_folder(ModelFolder(file.fetch().parent), compute)


def _from_folder(folder: ModelFolder, compute: Compute) -> ModelBackend:
    if "search" not in folder.config:
        raise ModelFolderError(f"{folder.path} holds a {folder.config['model'].get('type')}, not a captioner.")
    rendering = construct(Rendering, folder.config.get("rendering", {}), "rendering")
    model, search = to_device(folder.model(), compute, trains=False), folder.config["search"]
    detector, regression = folder.outlier_detector(), folder.regression()
    backend = ModelBackend(model, folder.vocabulary(), search, rendering, compute, detector, folder.path, regression)
    backend.ground_size = folder.ground_size()
    return backend


def _as_published(options: dict[str, Any], revision: str | None, compute: Compute) -> ModelBackend:
    """Load a vision-language model as it was published, to be asked and decoded as ``vlm/general`` says."""
    revisions = {f"{part}.revision": revision for part in ("model.backbone", "model.decoder", "vocabulary")}
    config = read_shipped("vlm/general", options | revisions)
    vocabulary = VOCABULARIES.build(config["vocabulary"])
    try:
        model = build_model(config["model"], vocabulary)
    except ConfigError as error:
        raise ModelFolderError(re.sub(r"^model\.\w+: ", "", str(error))) from error
    parts = pretrained_parts(model).values()
    fetch_all([*vocabulary.downloads(), *(file for part in parts for file in part.downloads())])
    vocabulary.fit([])
    source = digest([config["model"], config["search"], [load_published(part) for part in parts]])
    model = to_device(model.eval(), compute, trains=False)
    return ModelBackend(model, vocabulary, config["search"], Rendering(), compute, None, source)
