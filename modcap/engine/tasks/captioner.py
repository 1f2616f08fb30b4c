"""What every task that makes a captioner shares, whether it trains or not."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from modcap.data.batches import Batches
from modcap.data.records import Record, Splits
from modcap.downloads import Resource
from modcap.engine.prediction import caption_batch, model_batches, predict_all, with_live_features
from modcap.engine.runner_config import BATCH_SIZE
from modcap.engine.starting_point import load_starting_weights
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError, DataError
from modcap.inference.backends.model import ModelBackend
from modcap.metrics.published import published_scores
from modcap.metrics.scorers import Scorer
from modcap.models.caption import CaptionModel
from modcap.models.familiarity import MAX_IMAGES, Familiarity, summaries
from modcap.models.folder import build_model
from modcap.models.image_text import image_text
from modcap.registry import MODELS, SEARCHES, VOCABULARIES, Inner
from modcap.search.base import length_for, needs_embedding
from modcap.structures import Batch
from modcap.text.subwords import Subwords
from modcap.text.vocabulary import Vocabulary
from modcap.utils.arguments import parameters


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
        (any_text := Subwords()).fit([])  # The model's own vocabulary is not known yet.
        search = SEARCHES.build(_given_search(config), "search", vocabulary=any_text)
        scorer = Scorer(config["metrics"], config.get("best_by"))
        published_scores(config["published"], config["dataset"]["type"])
        return image_text().downloads() if needs_embedding(search) or scorer.need_images else []

    def start_model(self, spec: Mapping[str, Any]) -> None:
        """Build ``model`` for the ``vocabulary``, with published weights or those that ``init_from`` names."""
        self.model = build_model(spec, self.vocabulary)
        commits = load_starting_weights(self.model, self.vocabulary, self.config["init_from"])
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

    def _check_sizes(self, splits: Splits) -> None:
        """Say now, and not after training, that CIDEr cannot score a split of one image."""
        reports_cider = "CIDEr" in Scorer(self.config["metrics"]).metrics
        for split, records in splits.items():
            if len(records) == 1 and split != "train" and (reports_cider or (split == "val" and self.trains)):
                raise DataError(f"the {split} split has one image, and CIDEr needs two or more. Give it more.")

    def after_training(self) -> None:
        if self.sees_training_images:
            self.to(self.compute.device).eval()
            self.familiarity = Familiarity.fit(self._summaries("train"), self._summaries("val"))

    def _summaries(self, split: str) -> Tensor:
        records = self.splits[split][:: math.ceil(len(self.splits[split]) / MAX_IMAGES)]
        batches = model_batches(self.backend, records, self.compute)

        def summarise(batch: Batch) -> list[Tensor]:
            return list(summaries(with_live_features(self.model, batch).visual))

        return torch.stack(predict_all(summarise, batches, self.compute, BATCH_SIZE))

    def batches(self, split: str) -> Batches:
        return model_batches(self.backend, self.splits[split], self.compute, to_caption=split != "train")

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """A captioner that is ready once it is built has none."""
        return {}

    def predict(self, batch: Batch) -> list[str]:
        return [caption.text for caption in caption_batch(self.backend, batch)]

    def score(self, results: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scorer = Scorer(["BLEU", "ROUGE_L", "CIDEr"], self.config.get("best_by"))
        return scorer.of_records(results, records, self.rendering, str(self.compute.device))


def _given_search(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's search. ``max_length=None`` takes back the length that a base config has set."""
    spec = config["search"]
    if not isinstance(spec, Mapping):
        raise ConfigError(f'search: expected dict(type="BeamSearch", ...), not {spec!r}.')
    return {key: value for key, value in spec.items() if (key, value) != ("max_length", None)}
