"""This module resumes a run folder of format 1.

Its ``run.json`` has no fingerprint, but one hash of the config and the data. It has no options, and names each
prerequisite only by its folder in the cache. And its split may part a file from its copies.
"""

from collections.abc import Mapping
from dataclasses import replace
from inspect import getfile
from pathlib import Path
from typing import Any

from modcap.config.options import assign
from modcap.config.stages import Stage
from modcap.engine.plan import INCIDENTAL_KEYS, plugins_of, training_data, with_file_digests
from modcap.engine.run_folder import RunFolder
from modcap.errors import ConfigError
from modcap.utils.distributed import world_size
from modcap.utils.files import content_digest, digest, read_json
from modcap.utils.nested import map_leaves, paired_leaves
from modcap.utils.plugins import code_digests

# Format 1 hashed these keys even where they had their defaults.
_KEYS_OF_FORMAT_1 = (
    *("train_dataloader", "param_scheduler", "randomness", "precision", "custom_hooks", "loss", "search"),
    *("vocabulary", "augmentation", "label_smoothing", "policy", "temperature", "reward", "discount"),
)
# The hash that format 1 has of each plugin in modcap's repository whose file has changed since.
_PLUGIN_FILES = {"modcap_detr_regions": "73e51466f023791e"}


def stage_with_key(stage: Stage, record: dict[str, Any]) -> Stage | None:
    """Give ``stage`` if the record is of its run, and else ``None``."""
    rendering = record["config"]["rendering"]
    if "scale" in stage.config["rendering"] and "scale" not in rendering:  # Its stretch is in stored numbers.
        stage = stage.changed(lambda each: each.with_keys(rendering=rendering))
    return stage if _key(stage) == record["key"] else None


def _key(stage: Stage) -> str:
    """Compute the hash that format 1 stored for this stage."""
    defaults = stage.task.all_defaults()
    config = {
        key: value
        for key, value in stage.config.items()
        if key not in INCIDENTAL_KEYS and (key in _KEYS_OF_FORMAT_1 or key not in defaults or value != defaults[key])
    }
    config = with_file_digests(config, stage)
    config["init_from"] = {part: {"path": source} for part, source in config.get("init_from", {}).items()}
    if world_size() > 1:
        config["processes"] = world_size()
    if not config.get("augmentation"):
        config["train_dataloader"].pop("num_workers", None)
    config = map_leaves(lambda value: _key(value) if isinstance(value, Stage) else value, config)
    sources = {name: _source_digest(part) for name, part in plugins_of(stage).items()}
    return digest([1, config, sources, training_data(stage)])


def _source_digest(part: type) -> str:
    if part.__module__ == "__main__":
        return code_digests(part)[part.__name__]
    return _PLUGIN_FILES.get(part.__module__) or content_digest(Path(getfile(part)))


def stored_stage(record: dict[str, Any], requested: Stage, options: Mapping[str, Any]) -> Stage | None:
    """Give the stage that a record describes, or ``None`` if ``options`` would change it."""
    stored = _with_prerequisites(record, requested, {})
    config = stored.config_with(lambda need: need)
    try:
        for key, value in options.items():
            assign(config, key, value)
    except ConfigError:
        return None
    if config != stored.config:
        return None
    return stored.changed(lambda stage: stage.with_keys(rendering=requested.config["rendering"]))


def _with_prerequisites(record: dict[str, Any], requested: Stage, found: dict[str, Stage]) -> Stage:
    """Build a record's stage. A prerequisite is read from its own record, or is the requested one if that is lost."""
    for need, path in paired_leaves(requested.config, record["config"]):
        if isinstance(need, Stage) and isinstance(path, str) and path not in found:
            run = RunFolder(Path(path).parent)
            found[path] = _with_prerequisites(run.read(), need, found) if run.is_run() else need
    return Stage(record["name"], map_leaves(lambda value: found.get(value, value), record["config"]))


def with_stored_split(final: Stage, run: RunFolder) -> Stage:
    """Divide the data as the run's ``split.json`` does, if modcap made that split of the same images."""
    source = run.fold(1) if len(run.folds()) == 1 else run
    stored_dataset, dataset = run.read()["config"]["dataset"], final.config["dataset"]
    if not source.split.exists() or any(stored_dataset.get(key) != dataset.get(key) for key in ("seed", "split_seed")):
        return final
    saved = read_json(source.split)
    records = {record.id: record for own in final.splits.values() for record in own}
    if records.keys() != {key for keys in saved.values() for key in keys}:
        return final
    moved = [records[key] for split, keys in saved.items() for key in keys if records[key].split != split]
    if not moved or not all(record.is_split_made for record in moved):
        return final
    splits = {split: [records[key]._replace(split=split) for key in keys] for split, keys in saved.items()}
    return final.changed(lambda stage: replace(stage, splits=splits) if stage.config["dataset"] == dataset else stage)
