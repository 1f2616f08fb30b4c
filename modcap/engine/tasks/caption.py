"""Training a captioner: the one place where a model, an objective and a search meet."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from modcap.data.augmentation import ORIENTATIONS, RandomOrientation, build_augmentation
from modcap.data.batches import Batches
from modcap.data.records import Splits
from modcap.data.store import AnyStore
from modcap.downloads import Resource
from modcap.engine.prediction import with_live_features
from modcap.engine.starting_point import starting_files, starting_vocabulary, untrained_model
from modcap.engine.tasks.captioner import CaptionerTask
from modcap.errors import ConfigError
from modcap.models.caption import CaptionModel
from modcap.models.features import stored_features
from modcap.models.lora import LoRA
from modcap.objectives.policy_gradient import PolicyGradient
from modcap.objectives.siglip import siglip_files
from modcap.registry import LOSSES, TASKS, Inner
from modcap.structures import Batch
from modcap.utils.arguments import construct
from modcap.utils.devices import Compute


@TASKS.register_module("caption")
class CaptionTask(CaptionerTask):
    """Train a captioner with the config's ``loss``."""

    defaults: ClassVar = CaptionerTask.defaults | {
        "loss": {"type": "CrossEntropy"},
        "init_from": {},
        "augmentation": [],
        "lora": None,
        "best_by": None,
    }
    part_arguments: ClassVar = {**CaptionerTask.part_arguments, "loss": Inner(LOSSES)}
    revision = 1

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        self.best_by = config.get("best_by") or self.best_by
        self.vocabulary = starting_vocabulary(config, splits["train"])
        self.start_model(config["model"])
        self.objective = LOSSES.build(config["loss"], "loss", starting_model=self.model, **self.context("train"))
        self.validates_start = isinstance(self.objective, PolicyGradient)  # A policy can game its reward.
        self.lora = _lora(config, self.model)
        if self.lora:
            self.lora.attach()

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        files = super().check(config)
        LOSSES.check(config["loss"], "loss")
        model = untrained_model(config)
        _lora(config, model)
        changes = [type(change) for change in build_augmentation(config["augmentation"])]
        if changes and not model.train_backbone and (changes != [RandomOrientation] or model.regions is not None):
            raise ConfigError(
                "this augmentation needs model.train_backbone=True. Frozen features are stored, so they take "
                "only RandomOrientation, in a model without regions."
            )
        return files + siglip_files(config["loss"]) + starting_files(model, config)

    def batches(self, split: str) -> Batches:
        batches = super().batches(split)
        if split == "train":
            batches.vocabulary = self.vocabulary
            if self.model.backbone is not None and self.model.train_backbone:
                batches.read = self.reader(self.model.backbone, split)
            elif self.model.backbone is not None and self.config["augmentation"]:
                view = partial(stored_features, self.model.backbone, self.splits[split], self.compute, self.rendering)
                batches.stores = [AnyStore([view(orientation) for orientation in range(ORIENTATIONS)])]
        return batches

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.objective(self.model, with_live_features(self.model, batch))

    def after_training(self) -> None:
        if self.lora:
            self.lora.merge()
        super().after_training()


def _lora(config: Mapping[str, Any], model: CaptionModel) -> LoRA | None:
    if config["lora"] is None:
        return None
    if not isinstance(config["lora"], dict):
        raise ConfigError(f"lora: expected dict(rank=16) or None, not {config['lora']!r}.")
    return construct(LoRA, config["lora"], "lora", decoder=model.decoder)
