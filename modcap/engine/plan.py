"""From a stage to the steps that train it: checked, given their data, and keyed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modcap.data.records import Splits
from modcap.data.rendering import Rendering
from modcap.downloads import Resource
from modcap.engine.keys import Keys, stage_keys
from modcap.engine.runner_config import check_runner
from modcap.engine.stages import Stage
from modcap.engine.tasks.base import Task
from modcap.errors import ConfigError
from modcap.registry import DATASETS
from modcap.utils.arguments import construct
from modcap.utils.cache import cache_entry, offered_run
from modcap.utils.devices import check_precision
from modcap.utils.files import cache_dir
from modcap.utils.nested import map_leaves


@dataclass(frozen=True, eq=False)
class Step:
    """A stage that is ready to run.

    Attributes:
        config: Plain data, with each prerequisite's model folder in its place.
        cache_folder: Its run folder in the cache, where other stages look for its model.
        needs: The steps of the prerequisites that its config refers to.
    """

    name: str
    task: type[Task]
    config: dict[str, Any]
    splits: Splits
    keys: Keys
    cache_folder: Path
    needs: tuple["Step", ...]

    def prerequisites(self) -> Iterator["Step"]:
        """The steps that must be reused or trained before this one, in order. A reused one needs none of its own."""
        steps: list[Step] = []
        for step in self.needs:
            steps += [step] if step.is_cached() else [*step.prerequisites(), step]
        yield from dict.fromkeys(steps)

    def is_cached(self) -> bool:
        """Whether its model is in the cache, or in a finished run from which the cache can take it."""
        return (self.cache_folder / "model").exists() or offered_run(self.cache_folder) is not None


def check(final: Stage) -> tuple[list[Resource], list[Resource]]:
    """Find every mistake in a stage and its prerequisites, and name the datasets and the weights that they need."""
    datasets, weights = [], []
    for stage in (final, *final.prerequisites()):
        try:
            if stage.task.trains:
                check_runner(stage.config)
            construct(Rendering, stage.config["rendering"], "rendering")
            check_precision(stage.config["precision"])
            datasets += DATASETS.build(stage.config["dataset"], "dataset").downloads()
            weights += stage.task.check(stage.config)
        except ConfigError as error:
            raise ConfigError(f"{stage.name}: {error}") from error
    return datasets, weights


def plan(final: Stage, data: Mapping[Stage, Splits], folders: Mapping[str, Path] | None = None) -> Step:
    """The step of a stage that is adapted to its ``data``.

    ``folders`` names a folder for some prerequisites, by their run key, in place of today's in the cache.
    """
    keys: dict[Stage, Keys] = {}
    steps: dict[Stage, Step] = {}

    def with_folder(value: Any) -> Any:
        return str(steps[value].cache_folder / "model") if isinstance(value, Stage) else value

    for stage in (*final.prerequisites(), final):
        own = keys[stage] = stage_keys(stage, data[stage], keys)
        folder = (folders or {}).get(own.run) or cache_dir() / "stages" / f"{stage.config['task']}-{own.cache}"
        cache_entry("stages", folder.name)  # Claim it, wherever the run's record says that it is.
        needs = tuple(steps[need] for need in stage.needs)
        steps[stage] = Step(
            stage.name, stage.task, map_leaves(with_folder, stage.config), data[stage], own, folder, needs
        )
    return steps[final]
