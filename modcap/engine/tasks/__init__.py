"""What a stage trains, chosen by a config's ``task``."""

from modcap.engine.tasks.base import Task
from modcap.engine.tasks.caption import CaptionTask
from modcap.engine.tasks.critics import RewardTask, ValueTask
from modcap.engine.tasks.detector import DetectorTask
from modcap.engine.tasks.ensemble import EnsembleTask
from modcap.engine.tasks.neighbours import NeighboursTask
from modcap.engine.tasks.scene import SceneTask

TASKS: dict[str, type[Task]] = {
    "caption": CaptionTask,
    "neighbours": NeighboursTask,
    "ensemble": EnsembleTask,
    "scene": SceneTask,
    "detector": DetectorTask,
    "reward": RewardTask,
    "value": ValueTask,
}
