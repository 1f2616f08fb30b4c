"""``Task`` wraps a modcap model as the model that MMEngine's Runner trains."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from mmengine.model import BaseDataPreprocessor, BaseModel
from torch import Tensor, nn

from modcap.data.augmentation import build_augmentation
from modcap.data.batches import Batches
from modcap.data.images.ground import typical_ground_size
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record, Splits
from modcap.downloads.resources import Resource
from modcap.engine.runner.config import RUNNER_DEFAULTS
from modcap.models.backbones.base import Backbone
from modcap.models.cpu import PackedWeights
from modcap.models.folder import TrainingImages, save_model
from modcap.models.outliers import OutlierDetector
from modcap.models.regression import CiderRegression
from modcap.registry import MODELS, Inner
from modcap.structures import Batch
from modcap.text.vocabulary import Vocabulary
from modcap.utils.devices import Compute


class Task(BaseModel):
    """A task joins a model to its data, its loss and its validation.

    A subclass builds ``model`` and sets ``stored`` in its constructor. Like any part, it may declare which of its
    config's keys are ``part_arguments`` and ``path_arguments``.

    Attributes:
        defaults: The config keys that this task reads, besides those of every task.
        revision: Raise it when a fix makes the same config and data train another model. That outdates the cache.
        best_by: The validation score whose best epoch is kept.
        trains: ``False`` for a model that is ready once it is built.
        sees_training_images: ``False`` for a model that takes nothing from the training split.
        validates_start: Whether the weights that it starts from are validated too, and kept if no epoch does as well.
            ``train_cfg.val_begin`` overrides it.
        stored: What the model folder's ``config.json`` says.
        held_out: The split that ``predict`` is given.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    part_arguments: ClassVar[Mapping[str, Inner]] = {"model": Inner(MODELS)}
    revision: ClassVar[int] = 0
    best_by: str
    trains: ClassVar[bool] = True
    sees_training_images: ClassVar[bool] = True
    validates_start = False
    model: nn.Module
    stored: dict[str, Any]
    vocabulary: Vocabulary | None = None
    outlier_detector: OutlierDetector | None = None
    regression: CiderRegression | None = None
    training_images: TrainingImages | None = None
    held_out = "val"

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(BaseDataPreprocessor(non_blocking=compute.device.type == "cuda"))
        self.config, self.splits, self.compute = config, splits, compute
        self.rendering = Rendering(**config["rendering"])

    @classmethod
    def all_defaults(cls) -> dict[str, Any]:
        """Give the optional config keys with their defaults, those of every task included."""
        return RUNNER_DEFAULTS | cls.defaults

    @classmethod
    def required_keys(cls) -> list[str]:
        """List the config keys that have no default."""
        return ["dataset", "model", "optim_wrapper", "train_cfg"] if cls.trains else ["dataset", "model"]

    @classmethod
    @abstractmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        """Find the config's mistakes before any stage runs, and name the weight files that it needs."""

    @abstractmethod
    def batches(self, split: str) -> Batches:
        """Give the data of one split."""

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Give a batch's named terms. Those with ``loss`` in their name are summed; the others are only logged."""

    @abstractmethod
    def predict(self, batch: Batch) -> list[Any]:
        """Give one result per image."""

    @abstractmethod
    def score(self, results: Sequence[Any], records: Sequence[Record]) -> dict[str, float]:
        """Give the validation scores of what ``predict`` gave, with ``best_by`` among them."""

    def store_features(self, splits: Splits) -> None:
        """Run the frozen backbones, if there are any, on every split. So a damaged input is found before training."""

    def forward(self, *fields: Any, mode: str) -> dict[str, Tensor] | list[Any]:
        """Call ``loss`` or ``predict`` on a batch, which MMEngine hands over field by field."""
        with self.compute.autocast(), self._frozen_weights.in_use():
            return (self.predict if mode == "predict" else self.loss)(Batch(*fields))

    @cached_property
    def _frozen_weights(self) -> PackedWeights:
        return PackedWeights(weight for weight in self.parameters() if not weight.requires_grad)

    def init_weights(self) -> None:
        """Do nothing: the Runner would otherwise initialise pretrained weights again."""

    def learned_state(self, keep_vars: bool = False) -> dict[str, Tensor]:
        """Give the weights and buffers that training can change."""
        frozen = tuple(
            f"{name}."
            for name, module in self.named_modules()
            if (own := list(module.parameters())) and not any(parameter.requires_grad for parameter in own)
        )
        state = self.state_dict(keep_vars=keep_vars)
        return {name: value for name, value in state.items() if not name.startswith(frozen)}

    def reader(self, backbone: Backbone, split: str) -> Callable[[Picture], Tensor]:
        """Give the function that reads an image for a backbone in training, with the config's augmentation."""
        augmentation = build_augmentation(self.config["augmentation"] if split == "train" else [])
        # Loader processes may be spawned, which pickles this. A lambda would fail.
        return partial(_augmented, backbone, augmentation)

    def context(self, split: str) -> dict[str, Any]:
        """Give the arguments that are supplied to a loss or a reward on this split."""
        records = self.splits[split]
        return {"vocabulary": self.vocabulary, "records": records, "rendering": self.rendering, "compute": self.compute}

    def after_training(self) -> None:
        """Make the model ready for ``export``. Every process calls this, and only the first exports."""

    def export(self, folder: Path) -> None:
        """Write the model folder."""
        config = {"rendering": self.config["rendering"]} | self.stored
        if self.compute.precision == "int8":  # New images then get the features that it was trained on.
            config["precision"] = "auto"
        is_trained_captioner = "search" in config and self.sees_training_images
        if is_trained_captioner and (side := typical_ground_size([record.image for record in self.splits["train"]])):
            config["ground_size"] = side
        others = self.outlier_detector, self.regression, self.training_images
        save_model(folder, self.model, config, self.vocabulary, *others)


def _augmented(backbone: Backbone, augmentation: nn.Module, picture: Picture) -> Tensor:
    return augmentation(backbone.read(picture))
