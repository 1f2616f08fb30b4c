"""A model folder holds all that a trained model needs, as JSON and safetensors. Loading runs no code from it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from modcap import __version__
from modcap.errors import ConfigError, DataError, ModelFolderError, summarize
from modcap.models.outliers import OUTLIERS_FILE, OutlierDetector
from modcap.models.pretrained import Pretrained, pretrained_parts
from modcap.models.regression import REGRESSION_FILE, CiderRegression
from modcap.registry import BACKBONES, DECODERS, ENCODERS, MODELS, REGISTRIES, VOCABULARIES, plugin_parts
from modcap.text.vocabulary import Vocabulary
from modcap.utils.arguments import parameters
from modcap.utils.files import atomic, read_json, write_json
from modcap.utils.nested import is_spec, walk
from modcap.utils.overwriting import is_model_folder
from modcap.utils.plugins import origin

# Format 1 names no vocabulary, and has `Words`.
FORMAT_VERSION = 2
_TRAINING_IMAGES_FILE = "training_images.json"


class TrainingImages(NamedTuple):
    """The images that a model, or any modcap model that it started from, was trained on.

    Attributes:
        digests: Each image's ``image_digest``, or in some stored models its ``file_digest``.
        is_complete: ``False`` if one of those models has no such record.
    """

    digests: frozenset[str] = frozenset()
    is_complete: bool = True

    def joined(self, other: "TrainingImages") -> "TrainingImages":
        return TrainingImages(self.digests | other.digests, self.is_complete and other.is_complete)

    def save(self, folder: Path) -> None:
        write_json(folder / _TRAINING_IMAGES_FILE, {"complete": self.is_complete, "sha256": sorted(self.digests)})

    @classmethod
    def load(cls, folder: Path) -> "TrainingImages":
        content = read_json(folder / _TRAINING_IMAGES_FILE)
        return cls(frozenset(content["sha256"]), bool(content["complete"]))


def save_model(
    folder: Path,
    model: nn.Module,
    config: Mapping[str, Any],
    vocabulary: Vocabulary | None,
    *others: OutlierDetector | CiderRegression | TrainingImages | None,
) -> None:
    """Write a new folder. ``config`` has the ``model`` that built it and, for a captioner, its ``search``."""
    portable = {name: part.portable_spec() for name, part in pretrained_parts(model).items() if name in config["model"]}
    config = {**config, "model": {**config["model"], **portable}}
    if vocabulary:
        config["vocabulary"] = vocabulary.portable_spec()
    plugins = {name: origin(part) for name, part in plugin_parts(config)}
    header = {"format_version": FORMAT_VERSION, "modcap_version": __version__, "plugins": plugins}
    with atomic(folder) as partial:
        partial.mkdir()
        metadata = {"vocabulary": vocabulary.fingerprint()} if vocabulary else None
        (partial / "model.safetensors").write_bytes(safetensors.torch.save(_separate_tensors(model), metadata))
        for part in (vocabulary, *others):
            if part is not None:
                part.save(partial)
        files = sorted(file.name for file in partial.iterdir())  # What to download, once the folder is on the Hub.
        write_json(partial / "config.json", header | config | {"files": files})


def _separate_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Give the weights as safetensors takes them: contiguous, on the CPU, and with tied ones copied."""
    weights, storages = {}, set()
    for name, value in model.state_dict().items():
        value = value.cpu().contiguous()
        storage = value.untyped_storage()
        weights[name] = value.clone() if storage.data_ptr() in storages or storage.nbytes() != value.nbytes else value
        storages.add(storage.data_ptr())
    return weights


def build_model(spec: Mapping[str, Any], vocabulary: Vocabulary | None = None) -> Any:
    """Build the model that ``spec`` describes, with no weights loaded."""
    supplied = {} if vocabulary is None else {"vocabulary": vocabulary, "vocab_size": len(vocabulary)}
    return MODELS.build(spec, "model", **supplied)


class ModelFolder:
    """A folder that ``save_model`` wrote, or the run folder around one."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        is_around_one = not is_model_folder(path) and (path / "model" / "config.json").is_file()
        self.path = path / "model" if is_around_one else path
        if not (self.path / "config.json").is_file():
            raise ModelFolderError(f"{path} is no model folder: it has no config.json. Name a run's model/.")
        try:
            self.config = read_json(self.path / "config.json")
        except (OSError, DataError) as error:
            raise self._damaged("config.json is missing or is not JSON") from error
        version = self.config.get("format_version") if isinstance(self.config, dict) else None
        if not isinstance(version, int) or not isinstance(self.config.get("model"), dict):
            raise self._damaged("config.json was not written by modcap")
        if version > FORMAT_VERSION:
            raise ModelFolderError(
                f"{self.path} has format {version}, and this modcap reads up to {FORMAT_VERSION}. Upgrade modcap."
            )

    def vocabulary(self, settings: Mapping[str, Any] | None = None) -> Vocabulary:
        """Load the stored vocabulary, with those of ``settings`` that its kind takes, such as ``min_count``."""
        self._check_plugins()
        spec = self.config.get("vocabulary", {})
        with self._blaming_config():
            known = parameters(VOCABULARIES.find(spec, "vocabulary"))
            own = {key: value for key, value in (settings or {}).items() if key in known}
            vocabulary = VOCABULARIES.build(spec | own, "vocabulary")
        try:
            vocabulary.load(self.path)
        except (OSError, ValueError, DataError) as error:
            raise self._damaged(f"its vocabulary cannot be read ({str(error).rstrip('.')})") from error
        with self._weights() as file:
            trained_with = (file.metadata() or {}).get("vocabulary")  # An older folder does not say.
        if trained_with not in (None, vocabulary.fingerprint()):
            raise self._damaged("its weights were trained with another vocabulary, so the two do not fit")
        return vocabulary

    def outlier_detector(self) -> OutlierDetector | None:
        """Load the detector of images unlike its training images, or give ``None`` if the folder has none."""
        if not (self.path / OUTLIERS_FILE).exists():
            return None
        try:
            return OutlierDetector.load(self.path)
        except (KeyError, safetensors.SafetensorError) as error:
            raise self._damaged(f"{OUTLIERS_FILE} cannot be read") from error

    def regression(self) -> CiderRegression | None:
        """Load the regression that its search uses, or give ``None`` if the folder lists none."""
        if REGRESSION_FILE not in self.config.get("files", []):
            return None
        try:
            return CiderRegression.load(self.path)
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise self._damaged(f"{REGRESSION_FILE} cannot be read") from error

    def training_images(self) -> TrainingImages | None:
        """Read the hashes of the images that it was trained on, or give ``None`` if the folder has none."""
        if not (self.path / _TRAINING_IMAGES_FILE).exists():
            return None
        try:
            return TrainingImages.load(self.path)
        except (KeyError, TypeError, DataError) as error:
            raise self._damaged(f"{_TRAINING_IMAGES_FILE} cannot be read") from error

    def ground_size(self) -> float | None:
        """Give the side in metres of its training tiles, or ``None`` if it does not record that."""
        side = self.config.get("ground_size")
        if side is not None and not (isinstance(side, int | float) and 0 < side < float("inf")):
            raise self._damaged(f"its ground_size is {side!r}, and no number of metres")
        return side

    def commits(self) -> dict[str, str]:
        """Give the commit of each model on the Hub that its weights started from."""
        return self.config.get("commits", {})

    def _check_plugins(self) -> None:
        for name, source in self.config.get("plugins", {}).items():
            if not any(registry.get(name) for registry in REGISTRIES.values()):
                cure = f"Pass --plugin {source}" if source.endswith(".py") else "Install it"
                raise ModelFolderError(f'{self.path} needs "{name}" from the plugin {source}. {cure}.')

    def architecture(self) -> dict[str, Any]:
        """Give the ``model`` config, after checking that building it needs no missing plugin and runs no code."""
        self._check_plugins()
        with self._blaming_config():
            for spec in filter(is_spec, walk(self.config["model"])):  # At any depth, as in an ensemble's members.
                for part in (registry.get(str(spec["type"])) for registry in (BACKBONES, ENCODERS, DECODERS)):
                    if part is not None and issubclass(part, Pretrained):
                        part.check_stored(spec)
        return self.config["model"]

    def model(self) -> Any:
        """Load the model with its weights, on the CPU and in evaluation mode."""
        spec = self.architecture()
        has_words = {"search", "vocabulary"} & self.config.keys() or (self.path / "vocabulary.json").exists()
        vocabulary = self.vocabulary() if has_words else None
        with self._blaming_config():
            model = build_model(spec, vocabulary)
        self.load_into(model)
        return model.eval()

    @contextmanager
    def _blaming_config(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, ValueError) as error:
            raise ModelFolderError(f"{self.path / 'config.json'}: {error}") from error

    def load_into(self, module: nn.Module, part: str = "", new_words: int = 0) -> None:
        """Load the whole model's weights into ``module``, or those of one ``part`` such as ``backbone``.

        In a module whose vocabulary has ``new_words`` more at its end, those keep the weights that they have.
        """
        prefix = f"{part}." if part else ""
        with self._weights() as file:
            weights = {n.removeprefix(prefix): file.get_tensor(n) for n in file.offset_keys() if n.startswith(prefix)}
        if new_words:
            for name, own in module.state_dict().items():
                old = weights.get(name)
                if old is not None and own.ndim and own.shape == (len(old) + new_words, *old.shape[1:]):
                    weights[name] = torch.cat([old, own[len(old) :]])
        saved, wanted = ({(n, w.shape) for n, w in state.items()} for state in (weights, module.state_dict()))
        if misfits := sorted({name for name, _ in saved ^ wanted}):
            raise ModelFolderError(
                f"the weights in {self.path} do not fit the {part or 'model'}: {summarize(misfits, 3)}."
            )
        module.load_state_dict(weights)

    def _weights(self) -> Any:
        try:
            return safetensors.safe_open(self.path / "model.safetensors", "pt")
        except (OSError, safetensors.SafetensorError) as error:
            raise self._damaged(f"model.safetensors cannot be read ({error})") from error

    def _damaged(self, problem: str) -> ModelFolderError:
        return ModelFolderError(f"{self.path} is damaged: {problem}. Copy the whole folder again.")
