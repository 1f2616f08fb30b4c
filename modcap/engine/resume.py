"""This module decides whether ``--resume`` may continue a run, and with which stage.

A run's ``run.json`` has the fingerprint of its stage, by which a later command is checked. It also has the resolved
configs, from which the run goes on if a later release has changed a shipped one.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modcap.config.load import shipped_configs
from modcap.config.stages import Stage
from modcap.engine import migration
from modcap.engine.plan import INCIDENTAL_KEYS, keyed
from modcap.engine.results import check_scores_hold
from modcap.engine.run_folder import RunFolder
from modcap.errors import ConfigError, summarize
from modcap.utils.cache import cache_entry
from modcap.utils.nested import map_leaves, paired_leaves

_ABSENT = object()


class OtherRunError(ConfigError):
    """A folder holds a run of another config or of other data."""

    def __init__(self, folder: Path, differences: list[str]) -> None:
        super().__init__(
            f"{folder} cannot be resumed, as this command differs from its first in: {summarize(differences)}. "
            "Repeat the first command, or pass another --work-dir."
        )


def resumed(stage: Stage, run: RunFolder) -> Stage:
    """Give ``stage`` the prerequisites' models that ``run`` began with, even if a fix has outdated them since.

    Raises:
        OtherRunError: The run was trained from another stage.
    """
    record = run.read()
    if record["format_version"] == 1:
        if (same := migration.stage_with_key(stage, record)) is None:
            raise OtherRunError(run.folder, ["its config, seed, data or number of processes"])
        stage = same
    elif differences := list(dict.fromkeys(_differences(record["fingerprint"], stage.fingerprint))):
        raise OtherRunError(run.folder, differences)
    check_scores_hold(run, stage.splits)
    return keyed(stage, dict(_earlier_folders(stage, record["config"])))


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    """Name what differs between two fingerprints."""
    if before["data"] != now["data"]:
        yield "the training or validation data"
    if before["processes"] != now["processes"]:
        yield "the number of processes"
    for name in before["plugins"].keys() & now["plugins"].keys():
        old_files, files = before["plugins"][name], now["plugins"][name]
        # Another file may have come into the plugin's folder. If the plugin uses it, its own file has changed.
        yield from (f"the plugin's file {file}" for file in files if old_files.get(file, files[file]) != files[file])
    yield from _changed_keys(before["config"], now["config"], "")


def _changed_keys(before: Any, now: Any, key: str) -> Iterator[str]:
    """Name the dotted keys, at or below ``key``, whose values differ between two configs."""
    if _is_fingerprint(before) and _is_fingerprint(now):
        yield from (f"{difference} of a prerequisite" for difference in _differences(before, now))
    elif isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _changed_keys(before.get(name, _ABSENT), now.get(name, _ABSENT), f"{key}.{name}".lstrip("."))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for place, items in enumerate(zip(before, now, strict=True)):
            yield from _changed_keys(*items, f"{key}.{place}")
    elif before != now:
        yield key


def _is_fingerprint(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"config", "data", "plugins", "processes"}


def _earlier_folders(stage: Stage, stored_config: dict[str, Any]) -> Iterator[tuple[Stage, Path]]:
    """Give each prerequisite with the folder that the stored config names for it, if that still holds its work."""
    for need, stored in paired_leaves(stage.config, stored_config):
        if isinstance(need, Stage) and isinstance(stored, str):
            named = Path(stored).parent
            places = [RunFolder(cache_entry("stages", named.name)), RunFolder(named)]  # The cache may have moved.
            if earlier := next((place for place in places if place.has_work()), None):
                yield need, earlier.folder
                yield from _earlier_folders(need, earlier.read()["config"])


def request_record(final: Stage, options: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a resolved stage for ``run.json``. In a config, ``"@2"`` stands for the stage at that place."""
    stages = list(final.in_order())
    configs = [{"name": s.name, "config": s.config_with(lambda need: f"@{stages.index(need)}")} for s in stages]
    return {"options": _deciding_options(options), "stages": configs}


def stored_stage(run: RunFolder, requested: Stage, options: Mapping[str, Any]) -> Stage | None:
    """Give the form of a shipped config that ``run`` began with, or ``None`` if the command asks for something else."""
    record = run.read()
    if requested.name != record["name"] or requested.name not in shipped_configs():
        return None
    if record["format_version"] == 1:
        stored = migration.stored_stage(record, requested, _deciding_options(options))
    else:
        stored = _recorded_stage(record) if record.get("options") == _deciding_options(options) else None
    if stored is None:
        return None

    def with_todays_keys(stage: Stage) -> Stage:
        """Add the config keys that are new since the run began, and follow a dataset whose files have moved."""
        stage = Stage(stage.name, stage.task.all_defaults() | stage.config)
        is_same_dataset = stage.config["dataset"] == stored.config["dataset"]
        return stage.with_keys(dataset=requested.config["dataset"]) if is_same_dataset else stage

    incidental = {key: value for key, value in requested.config.items() if key in INCIDENTAL_KEYS}
    return stored.changed(with_todays_keys).with_keys(**incidental)


def _recorded_stage(record: dict[str, Any]) -> Stage:
    """Rebuild the stage that ``request_record`` described."""
    stages: dict[str, Stage] = {}
    for place, entry in enumerate(record["stages"]):
        config = map_leaves(lambda value: stages.get(value, value), entry["config"])
        final = stages[f"@{place}"] = Stage(entry["name"], config)
    return final


def _deciding_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the options that decide the model, as JSON would give them back."""
    deciding = {key: value for key, value in options.items() if key.partition(".")[0] not in INCIDENTAL_KEYS}
    return json.loads(json.dumps(deciding))
