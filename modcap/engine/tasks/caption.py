"""These tasks make a captioner: they choose its starting weights, train it by an objective, and validate it."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from modcap.data.augmentation import ORIENTATIONS, RandomOrientation, build_augmentation
from modcap.data.batches import Batches
from modcap.data.features import AnyStore, stored_features
from modcap.data.records import Record, Splits
from modcap.downloads.resources import Resource, local_file
from modcap.engine.prediction import caption_batch, model_batches, predict_all, with_live_features
from modcap.engine.runner.config import BATCH_SIZE
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError, DataError
from modcap.inference.backends.model import ModelBackend
from modcap.metrics.published_scores import published_scores
from modcap.metrics.scorers import Scorer
from modcap.models.caption import CaptionModel
from modcap.models.folder import ModelFolder, build_model
from modcap.models.outliers import MAX_IMAGES, OutlierDetector, summaries
from modcap.models.pretrained import Pretrained, load_published, pretrained_parts
from modcap.models.regression import CiderRegression
from modcap.models.siglip import image_text
from modcap.models.vlm.language_model import LanguageModel, LoRA
from modcap.objectives.policy_gradient import PolicyGradient
from modcap.objectives.rewards import siglip_files
from modcap.registry import BACKBONE_PARTS, LOSSES, MODELS, SEARCHES, TASKS, VOCABULARIES, Inner
from modcap.search.base import length_for, needs_embedding, needs_regression
from modcap.structures import Batch
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import Vocabulary
from modcap.utils.arguments import check_keys, construct, parameters
from modcap.utils.console import log
from modcap.utils.devices import Compute


class CaptionerTask(Task):
    """A task whose model captions images. A subclass sets ``model`` and ``vocabulary``."""

    defaults: ClassVar = {"search": {"type": "BeamSearch"}, "vocabulary": {}, "metrics": None, "published": None}
    part_arguments: ClassVar[Mapping[str, Inner]] = {
        "model": Inner(MODELS),
        "search": Inner(SEARCHES),
        "vocabulary": Inner(VOCABULARIES),
    }
    best_by = "CIDEr"
    model: CaptionModel
    vocabulary: Vocabulary

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        VOCABULARIES.check(config["vocabulary"], "vocabulary")
        any_text = Subwords()  # The model's own vocabulary is not known yet, and this one spells any prefix.
        any_text.fit([])
        search = SEARCHES.build(_given_search(config), "search", vocabulary=any_text)
        if needs_regression(search) and (not cls.sees_training_images or config["model"].get("train_backbone")):
            raise ConfigError(
                f"search: {type(search).__name__} is fitted to the training images' stored features. "
                "It needs a task that trains, and model.train_backbone=False."
            )
        scorer = Scorer(config["metrics"], config.get("best_by"))
        published_scores(config["published"], config["dataset"]["type"])
        return image_text().downloads() if needs_embedding(search) or scorer.need_images else []

    def start_model(self, spec: Mapping[str, Any]) -> None:
        """Build ``model`` for the ``vocabulary``, with published weights or those that ``init_from`` names."""
        self.model = build_model(spec, self.vocabulary)
        commits = _load_starting_weights(self.model, self.vocabulary, self.config["init_from"])
        self.stored = {"model": spec, "search": self.search, "commits": commits}

    @cached_property
    def search(self) -> dict[str, Any]:
        """The config's search. Where that sets no ``max_length``, it has room for the training captions."""
        spec = _given_search(self.config)
        default = parameters(SEARCHES.find(spec, "search")).get("max_length")
        if default is None or "max_length" in spec or not self.sees_training_images:
            return spec
        captions = (caption for record in self.splits["train"] for caption in record.captions)
        length = length_for(captions, self.vocabulary, default.default)
        return spec if length == default.default else spec | {"max_length": length}

    @cached_property
    def backend(self) -> ModelBackend:
        return ModelBackend(self.model, self.vocabulary, self.search, self.rendering, self.compute)

    def store_features(self, splits: Splits) -> None:
        self._check_sizes(splits)
        for split, records in splits.items():
            if split != "train" or self.sees_training_images:
                model_batches(self.backend, records, self.compute, to_caption=split != "train")
        if needs_regression(SEARCHES.find(self.search, "search")):
            self.regression = self.backend.regression = self._fit_regression(self.splits["train"])

    def _fit_regression(self, records: Sequence[Record]) -> CiderRegression:
        embeddings, started = self._summaries(records).numpy(), time.monotonic()
        regression = CiderRegression.fit(embeddings, [record.captions for record in records])
        settings = f"sharpness {regression.kernel.sharpness:g} and ridge {regression.kernel.ridge:g}"
        log(f"Fitted the regression to {len(records):,} images in {time.monotonic() - started:.1f} s, with {settings}")
        return regression

    def _check_sizes(self, splits: Splits) -> None:
        """Say now, and not after training, that CIDEr cannot score a split of one image."""
        reports_cider = "CIDEr" in Scorer(self.config["metrics"]).metrics
        for split, records in splits.items():
            if len(records) == 1 and split != "train" and (reports_cider or (split == "val" and self.trains)):
                raise DataError(f"the {split} split has one image, and CIDEr needs two or more. Give it more.")

    def after_training(self) -> None:
        if self.sees_training_images:
            self.to(self.compute.device).eval()
            samples = (own[:: math.ceil(len(own) / MAX_IMAGES)] for own in (self.splits["train"], self.splits["val"]))
            self.outlier_detector = OutlierDetector.fit(*map(self._summaries, samples))

    def _summaries(self, records: Sequence[Record]) -> Tensor:
        """Give each image's mean features, ``(images, dim)``."""
        batches = model_batches(self.backend, records, self.compute)

        def summarise(batch: Batch) -> list[Tensor]:
            return list(summaries(with_live_features(self.model, batch).visual))

        return torch.stack(predict_all(summarise, batches, self.compute, BATCH_SIZE))

    def batches(self, split: str) -> Batches:
        return model_batches(self.backend, self.splits[split], self.compute, to_caption=split != "train")

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Give no terms, as a captioner that is ready once it is built has no loss."""
        return {}

    def predict(self, batch: Batch) -> list[str]:
        return [caption.text for caption in caption_batch(self.backend, batch)]

    def score(self, results: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scorer = Scorer(["BLEU", "ROUGE_L", "CIDEr"], self.config.get("best_by"))
        return scorer.of_records(results, records, self.rendering, str(self.compute.device))


def _given_search(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give the config's search. ``max_length=None`` takes back the length that a base config has set."""
    spec = config["search"]
    if not isinstance(spec, Mapping):
        raise ConfigError(f'search: expected dict(type="BeamSearch", ...), not {spec!r}.')
    return {key: value for key, value in spec.items() if (key, value) != ("max_length", None)}


@TASKS.register_module("caption")
class CaptionTask(CaptionerTask):
    """Train a captioner with the config's ``loss``."""

    defaults: ClassVar = CaptionerTask.defaults | {
        "loss": {"type": "CrossEntropy"},
        "init_from": {},
        "augmentation": [],
        "lora": None,
        "prompt_tuning": False,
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
        _tune_prompt(config, self.model)

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        files = super().check(config)
        LOSSES.check(config["loss"], "loss")
        model = untrained_model(config)
        _lora(config, model)
        _tune_prompt(config, model)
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


def _tune_prompt(config: Mapping[str, Any], model: CaptionModel) -> None:
    """With ``prompt_tuning``, let the prompt learn. The language model then learns only through any ``lora``."""
    if not config["prompt_tuning"]:
        return
    if not isinstance(model.decoder, LanguageModel) or not model.decoder.learned_tokens:
        raise ConfigError("prompt_tuning: it needs a LanguageModel with learned_tokens. Start from vlm/prompt.")
    if config["lora"] is None:
        model.decoder.network.requires_grad_(False)
        model.decoder.classifier.requires_grad_(False)
    model.decoder.offsets.requires_grad_(True)


def starting_vocabulary(config: Mapping[str, Any], records: Sequence[Record]) -> Vocabulary:
    """Fit a vocabulary to the captions. A model that starts from another takes that one's, which may ``grow``."""
    spec, source = config["vocabulary"], config["init_from"].get("model")
    vocabulary = ModelFolder(source).vocabulary(spec) if source else VOCABULARIES.build(spec, "vocabulary")
    if not source or vocabulary.grow:
        try:
            vocabulary.fit(caption for record in records for caption in record.captions)
        except ValueError as error:
            raise ConfigError(f"vocabulary: {error}") from error
    return vocabulary


def _load_starting_weights(model: CaptionModel, vocabulary: Vocabulary, init_from: Mapping[str, str]) -> dict[str, str]:
    """Load the published weights and those of ``init_from``, and give the commit of each Hub model behind them."""
    commits: dict[str, str] = {}
    for part in _published_parts(model, init_from):
        commits |= load_published(part)
    if "model" in init_from:
        source = ModelFolder(init_from["model"])
        source.load_into(model, new_words=len(vocabulary) - len(source.vocabulary()))
        commits |= source.commits()
    for name, backbone in model.named_backbones().items():
        if name in init_from:
            source = ModelFolder(init_from[name])
            source.load_into(backbone, name)
            commits |= source.commits()
    return commits


def untrained_model(config: Mapping[str, Any]) -> CaptionModel:
    """Build the config's model with a vocabulary that has seen no captions, which is enough to find mistakes."""
    model = build_model(config["model"], VOCABULARIES.build(config["vocabulary"], "vocabulary"))
    for name, part in pretrained_parts(model).items():
        try:
            part.check_stored(part.portable_spec())
        except ValueError as error:
            raise ConfigError(f"model.{name}: its model folder would be refused: {error}") from error
    return model


def starting_files(model: CaptionModel, config: Mapping[str, Any]) -> list[Resource]:
    """List the files that the vocabulary and the weights need, apart from prerequisites' models."""
    init_from = config["init_from"]
    check_keys(init_from, ["model", *BACKBONE_PARTS], "init_from")
    files: list[Resource] = [local_file(source) for source in init_from.values() if isinstance(source, str)]
    if "model" not in init_from:
        files += VOCABULARIES.build(config["vocabulary"], "vocabulary").downloads()
    return files + [file for part in _published_parts(model, init_from) for file in part.downloads()]


def _published_parts(model: CaptionModel, init_from: Mapping[str, Any]) -> list[Pretrained]:
    """List the pretrained parts whose weights come from no earlier model."""
    if "model" in init_from:
        return []
    return [part for name, part in pretrained_parts(model).items() if name not in init_from]
