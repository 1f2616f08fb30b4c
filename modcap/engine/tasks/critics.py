"""These tasks train the networks that judge captions: the reward network, the value network and SigLIP's heads."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modcap.data.batches import Batches
from modcap.data.features import stored_features
from modcap.data.records import Record, Splits
from modcap.downloads.resources import Resource
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError
from modcap.models.critics import RewardNetwork, SigLIPHeads
from modcap.models.folder import ModelFolder, build_model
from modcap.models.siglip import image_text, prompted
from modcap.objectives.policy_gradient import discounted_sums, explained_variance
from modcap.objectives.rewards import reward_of_references, siglip_files
from modcap.registry import BACKBONE_PARTS, MODELS, REWARDS, TASKS, Inner
from modcap.structures import Batch
from modcap.text.vocabulary import PAD, Vocabulary
from modcap.utils.devices import Compute
from modcap.utils.distributed import batch_mean


class ContrastiveTask(Task):
    """Train by a two-way contrastive loss: each caption must find its image, and each image its captions.

    A subclass has the config key ``temperature``.
    """

    best_by = "image_to_text_R@10"
    GALLERY = 1000

    @abstractmethod
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Embed images, ``(images, dim)``, and captions, ``(images, captions, dim)``, as unit vectors.

        The third result is ``True`` for each real caption.
        """

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        images, captions, real = self.embed(batch)
        owner = real.nonzero()[:, 0]
        logits = (captions[real] @ images.T).float() / self.config["temperature"]
        to_text = -logits.log_softmax(dim=0).gather(1, owner[:, None]).mean()
        return {"loss_contrastive": (F.cross_entropy(logits, owner) + to_text) / 2}

    def predict(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        return [(image.cpu(), own[real].cpu()) for image, own, real in zip(*self.embed(batch), strict=True)]

    def score(self, results: Sequence[tuple[Tensor, Tensor]], records: Sequence[Record]) -> dict[str, float]:
        """Measure recall within galleries of 1,000 images and all their captions. A tie counts as a wrong answer."""
        to_text, to_image = [], []
        for start in range(0, max(1, len(results) - self.GALLERY + 1), self.GALLERY):
            images, captions = zip(*results[start : start + self.GALLERY], strict=True)
            counts = torch.tensor([len(embeddings) for embeddings in captions])
            own = torch.eye(len(images), dtype=torch.bool).repeat_interleave(counts, dim=0)
            cosines = torch.cat(captions) @ torch.stack(images).T
            right, wrong = cosines.where(own, -2), cosines.where(~own, -2)
            to_text.append((wrong >= right.amax(dim=0)).sum(dim=0))
            to_image.append((wrong >= right.amax(dim=1, keepdim=True)).sum(dim=1))
        ranks = {"image_to_text": torch.cat(to_text), "text_to_image": torch.cat(to_image)}
        return {f"{way}_R@{k}": (ahead < k).float().mean().item() for way, ahead in ranks.items() for k in (1, 10)}


class _CriticTask(Task):
    """Train a network that reads the features and the vocabulary of the captioner in ``policy``."""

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
        records, backbones = self.splits[split], self.backbones.values()
        stores = [stored_features(backbone, records, self.compute, self.rendering) for backbone in backbones]
        return Batches(records, stores, vocabulary=self.vocabulary)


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
        values = self.model(batch.visual, inputs)
        returns = discounted_sums(reward_of_references(reward, batch), self.config["discount"])
        return values, returns, targets != PAD

    def score(self, results: Sequence[Tensor], records: Sequence[Record]) -> dict[str, float]:
        return {"explained_variance": explained_variance(*torch.cat(list(results), dim=1)).item()}


@TASKS.register_module("siglip")
class SigLIPTask(ContrastiveTask):
    """Train ``SigLIPHeads`` on stored embeddings. The frozen model is epoch 0, so the result is never worse."""

    defaults: ClassVar = {"temperature": 0.02}
    validates_start = True
    model: SigLIPHeads

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        self.stored = {"model": config["model"]}
        self.model = build_model(config["model"])
        self.siglip = image_text(self.model.weights, compute)
        self.captions: dict[str, tuple[Tensor, ...]] = {}

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        MODELS.check(config["model"], "model")
        return image_text(config["model"].get("weights")).downloads()

    def batches(self, split: str) -> Batches:
        records = self.splits[split]
        texts = self.siglip.stored_texts(prompted(caption for record in records for caption in record.captions))
        self.captions[split] = texts.split([len(record.captions) for record in records])
        return Batches(records, [self.siglip.image_store([record.image for record in records], self.rendering)])

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        assert batch.visual.embedding is not None
        own = [self.captions["train" if self.training else self.held_out][n] for n in batch.indices.tolist()]
        texts = self.compute.put(pad_sequence(own, batch_first=True))
        real = self.compute.put(torch.arange(texts.shape[1]) < torch.tensor([*map(len, own)])[:, None])
        return self.model.embed_images(batch.visual.embedding), self.model.embed_texts(texts), real
