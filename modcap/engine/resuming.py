"""Finding what ``--resume`` goes on with, in a run that an earlier release may have begun."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modcap.data.records import Splits
from modcap.engine.options import assign
from modcap.engine.plan import Step, plan
from modcap.engine.runs import RunFolder
from modcap.engine.stages import Stage
from modcap.errors import ConfigError
from modcap.utils.arguments import check_keys
from modcap.utils.config_files import shipped_configs
from modcap.utils.console import log
from modcap.utils.files import cache_dir, read_json
from modcap.utils.nested import map_leaves, walk


def resumed_step(run: RunFolder, stage: Stage, data: Mapping[Stage, Splits], options: Mapping[str, Any]) -> Step | None:
    """The step that goes on with the work in ``run``, or ``None`` if that is another stage's.

    It keeps the prerequisites' models that the run began with, even if a fix has outdated them since. And if the run
    began with an older form of a shipped config, it keeps that form.
    """
    record = run.read()
    earlier = filter(None, map(_prerequisite_at, walk(record["config"])))
    folders = {each.read()["key"]: each.folder for each in earlier}
    if "cache_key" not in record:  # The first release named every stage's folder after its run key.
        folders = {folder.name.rpartition("-")[2]: folder for folder in cache_dir().glob("stages/*")} | folders
    step = plan(stage, data, folders)
    if step.keys.run != record["key"] and stage.name == record["name"] and stage.name in shipped_configs():
        stored = _stored_stage(run, stage.config["dataset"])
        try:
            for key, value in options.items():
                # The record has no variables and no labels of prerequisites, so such an option cannot be checked.
                check_keys([key.partition(".")[0]], stored.config, "options")
                assign(stored.config, key, value)
        except ConfigError:
            return None
        step = plan(stored, dict.fromkeys((*stored.prerequisites(), stored), data[stage]), folders)
        if step.keys.run == record["key"]:
            log(f"{run.folder} began with other settings of {stage.name}, and keeps them: see its run.json.")
    return step if step.keys.run == record["key"] else None


def with_stored_split(run: RunFolder, final: Stage, data: Mapping[Stage, Splits]) -> dict[Stage, Splits]:
    """``data`` as a run of format 1 divided it, which may have parted a file from its copies."""
    source = run.fold(1) if len(run.folds()) == 1 else run
    stored_dataset, dataset = run.read()["config"]["dataset"], final.config["dataset"]
    same_seed = all(stored_dataset.get(key) == dataset.get(key) for key in ("seed", "split_seed"))
    if not (source.split.exists() and same_seed):
        return dict(data)
    saved = read_json(source.split)
    records = {record.id: record for own in data[final].values() for record in own}
    if records.keys() != {key for keys in saved.values() for key in keys}:
        return dict(data)
    pairs = [(records[key], split) for split, keys in saved.items() for key in keys]
    if not any(record.split != split for record, split in pairs):
        return dict(data)
    if any(record.split != split and not record.is_split_made for record, split in pairs):
        return dict(data)
    stored = {split: [records[key]._replace(split=split) for key in keys] for split, keys in saved.items()}
    return {stage: stored if stage.config["dataset"] == dataset else splits for stage, splits in data.items()}


def _prerequisite_at(value: Any) -> RunFolder | None:
    """The prerequisite's run, if ``value`` is the path of a model in a cache's ``stages``."""
    if not isinstance(value, str) or not Path(value).match("stages/*/model"):
        return None
    run = RunFolder(Path(value).parent)
    return run if run.has_work() else None


def _stored_stage(run: RunFolder, dataset: dict[str, Any]) -> Stage:
    """The stage that a run's record describes. Its ``dataset`` may have moved."""
    record = run.read()

    def with_stage(value: Any) -> Any:
        return _stored_stage(earlier, dataset) if (earlier := _prerequisite_at(value)) else value

    return Stage(record["name"], map_leaves(with_stage, record["config"]) | {"dataset": dataset})
