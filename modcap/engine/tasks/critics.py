"""Training the reward network and the value network, on a captioner's features and vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from modcap.data.batches import Batches
from modcap.data.records import Record, Splits
from modcap.downloads import Resource
from modcap.engine.tasks.base import Task
from modcap.engine.tasks.contrastive import ContrastiveTask
from modcap.errors import ConfigError
from modcap.models.critics import RewardNetwork
from modcap.models.features import stored_features
from modcap.models.folder import ModelFolder, build_model
from modcap.objectives.policy_gradient import discounted_sums, explained_variance
from modcap.objectives.rewards import reward_of_references
from modcap.objectives.siglip import siglip_files
from modcap.registry import BACKBONE_PARTS, MODELS, REWARDS, TASKS, Inner
from modcap.structures import Batch
from modcap.text.vocabulary import PAD, Vocabulary
from modcap.utils.devices import Compute
from modcap.utils.distributed import batch_mean


class _CriticTask(Task):
    vocabulary: Vocabulary

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        policy = ModelFolder(config["policy"])
        self.vocabulary, self.backbones = policy.vocabulary(), policy.model().named_backbones()
        widths = {BACKBONE_PARTS[name].width: backbone.dim for name, backbone in self.backbones.items()}
        self.stored = {"model": config["model"] | widths}
        self.model = build_model(self.stored["model"], self.vocabulary)

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        if config["policy"] is None:
            raise ConfigError("set `policy` to the captioner whose features and vocabulary this network reads.")
        MODELS.check(config["model"], "model")
        return []

    def batches(self, split: str) -> Batches:
        stores = [
            stored_features(backbone, self.splits[split], self.compute, self.rendering)
            for backbone in self.backbones.values()
        ]
        return Batches(self.splits[split], stores, vocabulary=self.vocabulary)


@TASKS.register_module("reward")
class RewardTask(_CriticTask, ContrastiveTask):
    """Train a ``RewardNetwork`` from scratch."""

    defaults: ClassVar = {"policy": None, "temperature": 0.1}
    model: RewardNetwork

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        images = self.model.embed_images(batch.visual)
        captions = self.model.embed_prefixes(batch.tokens[:, 1:])[:, -1].unflatten(0, (len(images), -1))
        return images, captions, batch.weights.view(len(images), -1) > 0


@TASKS.register_module("value")
class ValueTask(_CriticTask):
    """Regress the reward still to come along the true captions (A2C, eq. 16)."""

    defaults: ClassVar = {"policy": None, "reward": None, "discount": 1.0}
    part_arguments: ClassVar = {"model": Inner(MODELS), "reward": Inner(REWARDS)}
    revision = 1
    best_by = "explained_variance"

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        self.rewards: dict[str, torch.nn.Module] = {}

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        REWARDS.check(config["reward"], "reward")
        return super().check(config) + siglip_files(config["reward"])

    def batches(self, split: str) -> Batches:
        # A reward may look up references by an image's place in its split, so each split has its own.
        reward = REWARDS.build(self.config["reward"], "reward", **self.context(split))
        self.rewards[split] = reward.to(self.compute.device)
        return super().batches(split)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        values, returns, real = self._values_and_returns(batch)
        return {"loss_value": batch_mean((values - returns)[real] ** 2)}

    def predict(self, batch: Batch) -> list[Tensor]:
        values, returns, real = (x.view(len(batch.indices), -1).cpu() for x in self._values_and_returns(batch))
        return [pair[:, keep] for pair, keep in zip(torch.stack([values, returns], dim=1), real, strict=True)]

    def _values_and_returns(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        inputs, targets = batch.tokens[:, :-1], batch.tokens[:, 1:]
        reward = self.rewards["train" if self.training else self.held_out]
        return (
            self.model(batch.visual, inputs),
            discounted_sums(reward_of_references(reward, batch), self.config["discount"]),
            targets != PAD,
        )

    def score(self, results: Sequence[Tensor], records: Sequence[Record]) -> dict[str, float]:
        return {"explained_variance": explained_variance(*torch.cat(list(results), dim=1)).item()}
