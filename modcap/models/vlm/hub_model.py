"""``HubModel`` builds a ``transformers`` language or vision-language model safely from an untrusted config."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from modcap.downloads.resources import Resource, fetch_all, has_file, model_files, optional_file
from modcap.errors import DataError, require, suggest
from modcap.models.pretrained import from_pretrained
from modcap.models.vlm.families import Family
from modcap.registry import VLM_FAMILIES
from modcap.utils.files import read_json, read_text

_TEXT_TYPES = ("llama", "qwen2")
# Only numbers, lists of numbers, nulls and these names reach transformers, as other text can make it fetch code.
_NAMES = ("model_type", "hidden_act", "projector_hidden_act", "vision_feature_select_strategy", "rope_type")
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_SECTIONS = ("text_config", "vision_config", *_ROPE_SECTIONS)


class HubModel:
    """A model on the Hugging Face Hub or in a folder, of which a backbone or a decoder takes its own part.

    Args:
        weights: Where it is, or ``None`` for random weights.
        revision: A branch, a tag or a commit on the Hub.
        architecture: Its ``config.json``; by default that of ``weights``.

    Attributes:
        family: ``None`` for a model of text alone.
        config: The ``transformers`` config.
        architecture: Plain data that gives the same config again.
    """

    def __init__(self, weights: str | None, revision: str | None, architecture: Mapping[str, Any] | None) -> None:
        require("hf", "a pretrained language or vision-language model")
        from transformers import AutoConfig

        self.weights, self.revision = weights, revision
        given = architecture or self.json("config.json")
        settings = _safe(given)
        self.family = _family(settings, self.name)
        if not architecture and not self.family:
            settings |= self._end_tokens()
        self.config = AutoConfig.for_model(**settings)
        if not architecture:  # A stored architecture is what its weights were trained with.
            self._check_supported(given)
        self.architecture = _architecture(self.config)

    @property
    def name(self) -> str:
        return self.weights or "the model"

    def _end_tokens(self) -> dict[str, Any]:
        """Give the end tokens that ``generate`` stops at, which are often more than ``config.json`` has."""
        file = optional_file(self.weights, self.revision, "generation_config.json")
        tokens = _safe(read_json(file)).get("eos_token_id") if file else None
        return {} if tokens is None else {"eos_token_id": tokens}

    def _check_supported(self, given: Mapping[str, Any]) -> None:
        """Refuse a model that would load, and then compute something else than ``transformers`` does."""
        text = given.get("text_config") or given
        if given.get("quantization_config") or text.get("quantization_config"):
            raise ValueError(f"{self.name} is quantised, which is not supported. Name the model that it was made from.")
        layers = text.get("layer_types") or getattr(self.config.get_text_config(), "layer_types", None) or []
        if set(layers) - {"full_attention"}:
            raise ValueError(f"{self.name} has sliding-window attention, which is not supported. Choose another model.")
        if self.family:
            self.family.check_config(self.config, self.name)

    def chat_template(self) -> str | None:
        """Give the source of its processor's chat template, if it has one. That is code, and is never run."""
        if file := optional_file(self.weights, self.revision, "chat_template.jinja"):
            return read_text(file)
        for name in ("chat_template.json", "processor_config.json"):
            file = optional_file(self.weights, self.revision, name)
            if file and (source := read_json(file).get("chat_template")):
                return str(source)
        return None

    def json(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files, or give ``{}`` for a model with random weights."""
        fetch_all(files := model_files(self.weights, self.revision, name))
        return read_json(files[0].fetch()) if files else {}

    def downloads(self) -> list[Resource]:
        return model_files(self.weights, self.revision, "config.json", *self._weight_files())

    def _weight_files(self) -> list[str]:
        """Name the weight files. A large model has several, which an index lists."""
        whole, index = "model.safetensors", "model.safetensors.index.json"
        if has_file(self.weights, self.revision, whole) or not has_file(self.weights, self.revision, index):
            return [whole]
        return [index, *sorted({Path(name).name for name in self.json(index)["weight_map"].values()})]

    def build(self) -> Any:
        """Build the whole model. Weights that are to be loaded are left unset, which costs neither time nor memory."""
        from transformers.initialization import no_init_weights

        with no_init_weights() if self.weights else nullcontext():
            return self._auto_class().from_config(self.config)

    def load(self) -> Any:
        """Load the whole model with its published weights, in their own precision."""
        fetch_all(files := self.downloads())
        with suppress(DataError):  # The card gives the licence, and a model works without one.
            optional_file(self.weights, self.revision, "README.md")
        config = type(self.config).from_dict(self.config.to_dict())
        return from_pretrained(self._auto_class(), files[0].fetch().parent, self.name, config=config)

    def _auto_class(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        return AutoModelForImageTextToText if self.family else AutoModelForCausalLM


def _family(settings: Mapping[str, Any], name: str) -> Family | None:
    """Find the model's family, or ``None`` for text alone, and refuse a type of network that is not known to work."""
    kind = settings.get("model_type")
    text = (settings.get("text_config") or {}).get("model_type")
    vision = (settings.get("vision_config") or {}).get("model_type")
    if kind in _TEXT_TYPES:
        return None
    family: Any = VLM_FAMILIES.get(str(kind))
    if family is None:
        known = ", ".join([*VLM_FAMILIES.parts(), *_TEXT_TYPES])
        raise ValueError(
            f'{name} is of type "{kind}", which is not supported. These are: {known}. A plugin may add one.'
        )
    for part, given, supported in (
        ("language model", text, _TEXT_TYPES),
        ("vision tower", vision, family.vision_types),
    ):
        if given is not None and given not in supported:
            raise ValueError(
                f'the {part} of {name} is of type "{given}", which is not supported. {suggest("", supported)}'
            )
    return family()


def _safe(settings: Mapping[str, Any], names: tuple[str, ...] = _NAMES) -> dict[str, Any]:
    """Keep the settings that cannot name code. Only those in ``names`` may be text."""
    safe: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _SECTIONS:
            if isinstance(value, Mapping):
                # Older files call the `rope_type` just `type`.
                safe[key] = _safe(value, (*_NAMES, "type") if key in _ROPE_SECTIONS else _NAMES)
        elif key in names:
            if isinstance(value, str):
                safe[key] = value
        elif _is_plain_name(key) and (value is None or _is_numeric(value)):
            safe[key] = value
    return safe


def _is_plain_name(key: str) -> bool:
    return not key.startswith("_") and "remote" not in key and key != "quantization_config"


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)


def _architecture(config: Any) -> dict[str, Any]:
    """Give the settings that a config's class takes, without the many others that published files carry along."""
    settings = {"model_type": config.model_type}
    for name, parameter in inspect.signature(type(config)).parameters.items():
        value = getattr(config, name, parameter.default)
        if value is not None or parameter.default is not None:  # A null only counts where it replaces a default.
            settings[name] = _architecture(value) if hasattr(value, "model_type") else value
    return _safe(settings)
