"""These tasks take no gradient steps: a captioner as it was published, the instant model, and nearest neighbours."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from modcap.data.records import Splits
from modcap.downloads.resources import Resource
from modcap.engine.prediction import predict_all
from modcap.engine.tasks.caption import CaptionerTask, CaptionTask, starting_files, starting_vocabulary, untrained_model
from modcap.models.baselines import image_keys
from modcap.registry import TASKS
from modcap.text.vocabulary import END
from modcap.utils.devices import Compute


@TASKS.register_module("zero_shot")
class ZeroShotTask(CaptionerTask):
    """Export and score a model with its published weights, or those of ``init_from``. It learns nothing."""

    defaults: ClassVar = CaptionerTask.defaults | {"init_from": {}}
    trains = False
    sees_training_images = False

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        self.vocabulary = starting_vocabulary(config, splits["train"])
        self.start_model(config["model"])

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        return super().check(config) + starting_files(untrained_model(config), config)


@TASKS.register_module("instant")
class InstantTask(ZeroShotTask):
    """Fit the regression of an ``Instant`` model to the training images' features and captions."""

    defaults: ClassVar = ZeroShotTask.defaults | {"search": {"type": "Retrieval"}, "vocabulary": {"type": "Subwords"}}
    sees_training_images = True


@TASKS.register_module("neighbours")
class NeighboursTask(CaptionerTask):
    """Store the training images' features and captions in a ``NearestNeighbours`` model."""

    # It takes a trained captioner's keys, so that a config may switch between the two.
    defaults: ClassVar = CaptionTask.defaults | {"search": {"type": "BeamSearch", "beam_size": 1, "max_length": 200}}
    trains = False

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        self.vocabulary = starting_vocabulary(config, splits["train"])
        captions = [[[*self.vocabulary.encode(text), END] for text in record.captions] for record in splits["train"]]
        memory = [len(captions), max(map(len, captions)), max(len(tokens) for own in captions for tokens in own)]
        self.start_model(config["model"] | {"memory": memory})

        keys = predict_all(lambda batch: list(image_keys(batch.visual).cpu()), self.batches("train"), compute, 256)
        self.model.decoder.get_buffer("keys").copy_(torch.stack(keys))
        for rows, own in zip(self.model.decoder.get_buffer("captions"), captions, strict=True):
            for row, tokens in zip(rows, own, strict=False):
                row[: len(tokens)] = torch.tensor(tokens)

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        return super().check(config) + starting_files(untrained_model(config), config)
