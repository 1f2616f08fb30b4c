"""Scoring a pretrained captioner as it was published."""

from collections.abc import Mapping
from typing import Any, ClassVar

from modcap.data.records import Splits
from modcap.downloads import Resource
from modcap.engine.starting_point import starting_files, starting_vocabulary, untrained_model
from modcap.engine.tasks.captioner import CaptionerTask
from modcap.registry import TASKS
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
