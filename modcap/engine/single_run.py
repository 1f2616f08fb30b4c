"""A stage on one division of its data: a whole run, or one fold of a cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from modcap.data.records import Splits
from modcap.engine.plan import Step, plan
from modcap.engine.results import check_scores_hold
from modcap.engine.resuming import resumed_step
from modcap.engine.runs import RunFolder
from modcap.engine.stage_data import adapt_to_data
from modcap.engine.stages import Stage
from modcap.engine.training import complete


@dataclass(frozen=True)
class SingleRun:
    """A stage with its ``data``, the ``options`` that it was given, and the ``step`` that trains it."""

    stage: Stage
    data: Mapping[Stage, Splits]
    options: Mapping[str, Any]
    step: Step

    @classmethod
    def planned(cls, stage: Stage, data: dict[Stage, Splits], options: Mapping[str, Any]) -> Self:
        """It adapts ``stage`` to the data."""
        adapt_to_data(data)
        return cls(stage, data, options, plan(stage, data))

    @property
    def config(self) -> dict[str, Any]:
        return self.step.config

    def model(self, run: RunFolder) -> Path:
        return run.model

    def resumed(self, run: RunFolder) -> Self | None:
        """What goes on with the work in ``run``, or ``None`` if that is another's."""
        step = resumed_step(run, self.stage, self.data, self.options)
        if step is None:
            return None
        check_scores_hold(run, step.splits)
        return replace(self, step=step)

    def outline(self, run: RunFolder | None) -> list[tuple[str, str]]:
        """Each stage's name, and what is done for it. ``run`` has the work so far, if any counts."""
        action = _action(run) if run else "train"
        earlier = () if action == "reuse" else self.step.prerequisites()
        actions = [
            (each.name, "reuse" if each.is_cached() else _action(RunFolder(each.cache_folder))) for each in earlier
        ]
        return [*actions, (self.step.name, action)]

    def complete(self, run: RunFolder, device: torch.device, started: float) -> None:
        complete(self.step, run, device, started)


def _action(run: RunFolder) -> str:
    if run.has_model():
        return "reuse"
    return "resume" if run.checkpoint.exists() else "train"
