"""Finding the model that a name stands for: a folder, a short name, or a model on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modcap.downloads import HubFile, fetch_all
from modcap.errors import ConfigError, ModelFolderError, suggest
from modcap.models.caption import CaptionModel
from modcap.models.familiarity import Familiarity
from modcap.models.folder import ModelFolder, build_model
from modcap.models.pretrained import load_published, pretrained_parts
from modcap.registry import VOCABULARIES
from modcap.text.vocabulary import Vocabulary
from modcap.utils.files import digest, read_json

_ON_THE_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w./-]+))?")


class ShortName(NamedTuple):
    """A published vision-language model that needs no training."""

    repository: str
    summary: str
    merged_share: float = 0.0


_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORT_NAMES = {
    "general": ShortName(_SMOLVLM, "One English sentence about a photograph. 0.5 GB."),
    "general-fast": ShortName(_SMOLVLM, "The same, faster, with half of an image's patches merged into others.", 0.5),
}
# How a published model is asked and decoded. configs/vlm/general.py has the same, to be scored on a dataset.
PROMPT = "What is happening in this image? Answer in one short sentence."
SEARCH = {
    "type": "BeamSearch",
    "beam_size": 3,
    "length_penalty": 0.5,
    "min_length": 6,
    "one_sentence": True,
    "no_repeat_ngram": 3,
}


class Loaded(NamedTuple):
    """A captioner's parts, on the CPU.

    Attributes:
        source: Its model folder; or, for a published vision-language model, a hash of its settings and commit.
    """

    model: CaptionModel
    vocabulary: Vocabulary
    search: Mapping[str, Any]
    rendering: dict[str, Any]
    familiarity: Familiarity | None
    source: Path | str


def load_model(name: str | Path) -> Loaded:
    """A folder that exists wins over a name."""
    if Path(name).expanduser().exists():
        return _from_folder(ModelFolder(name))
    if short := SHORT_NAMES.get(str(name)):
        return _published(short.repository, None, short.merged_share)
    if not (found := _ON_THE_HUB.fullmatch(str(name))):
        raise ModelFolderError(
            f"{name} is no model folder: it does not exist. Name a run's model/, a model on the Hub as hf:ORG/NAME, "
            f"or a short name. {suggest(str(name), SHORT_NAMES)}"
        )
    fetch_all([file := HubFile(found["repository"], "config.json", found["revision"])])
    config = read_json(file.fetch())
    if not isinstance(config, dict) or "format_version" not in config:
        return _published(file.repository, file.revision)
    # No file comes from outside the folder.
    names = [Path(str(name)).name for name in config.get("files", ["model.safetensors", "vocabulary.json"])]
    fetch_all(HubFile(file.repository, name, file.revision) for name in names)
    return _from_folder(ModelFolder(file.fetch().parent))


def _from_folder(folder: ModelFolder) -> Loaded:
    if "search" not in folder.config:
        raise ModelFolderError(f"{folder.path} holds a {folder.config['model'].get('type')}, not a captioner.")
    settings = folder.config["search"], folder.config.get("rendering", {})
    return Loaded(folder.model(), folder.vocabulary(), *settings, folder.familiarity(), folder.path)


def _published(repository: str, revision: str | None, merged_share: float = 0.0) -> Loaded:
    """A vision-language model as it was published, in our model's shape."""
    weights = {"weights": repository, "revision": revision}
    spec = {
        "type": "CaptionModel",
        "backbone": {"type": "VisionTower", **weights} | ({"merged_share": merged_share} if merged_share else {}),
        "encoder": {"type": "Identity"},
        "decoder": {"type": "LanguageModel", **weights, "prompt": PROMPT},
    }
    vocabulary = VOCABULARIES.build({"type": "Subwords", **weights})
    try:
        model = build_model(spec, vocabulary)
    except ConfigError as error:
        raise ModelFolderError(re.sub(r"^model\.\w+: ", "", str(error))) from error
    parts = pretrained_parts(model).values()
    fetch_all([*vocabulary.downloads(), *(file for part in parts for file in part.downloads())])
    vocabulary.fit([])
    commits = [load_published(part) for part in parts]
    return Loaded(model.eval(), vocabulary, SEARCH, {}, None, digest([spec, SEARCH, commits]))
