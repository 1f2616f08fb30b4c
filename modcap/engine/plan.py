"""Planning makes a stage ready to run: it checks the config, reads the data, and finds the stage's cache folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from modcap.config.stages import Stage
from modcap.data.audit import read_splits
from modcap.data.images.picture import DATA_REVISION
from modcap.data.images.rendering import Rendering
from modcap.data.images.stretch import fit_rendering, log_reading_notes
from modcap.data.records import Splits
from modcap.downloads.resources import Resource
from modcap.engine.run_folder import RunFolder
from modcap.engine.runner.config import check_runner
from modcap.engine.tasks.scene import has_scenes
from modcap.errors import ConfigError
from modcap.models.folder import ModelFolder
from modcap.registry import DATASETS, map_paths, plugin_parts
from modcap.utils.arguments import construct
from modcap.utils.cache import cache_entry, offered_run
from modcap.utils.console import log
from modcap.utils.devices import check_precision
from modcap.utils.distributed import on_rank_zero, world_size
from modcap.utils.files import content_digest, digest
from modcap.utils.plugins import code_digests, origin

# These keys do not change what is learned. The dataset counts by its records, wherever they came from.
INCIDENTAL_KEYS = ("dataset", "custom_imports", "metrics", "published", "visualizer", "default_hooks", "val_dataloader")


def check(final: Stage) -> tuple[list[Resource], list[Resource]]:
    """Find every mistake in a stage and its prerequisites, and name the datasets and the weights that they need."""
    datasets, weights = [], []
    *prerequisites, _ = final.in_order()
    for stage in (final, *prerequisites):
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


def with_data(final: Stage) -> Stage:
    """Give a stage and each prerequisite its splits. A dataset that several name is read once."""
    datasets: dict[str, Splits] = {}

    def read(stage: Stage) -> Stage:
        name = digest(_as_plain_data(stage.config["dataset"]))
        if name not in datasets:
            datasets[name] = read_splits(DATASETS.build(stage.config["dataset"], "dataset"), decode=True)
            log_reading_notes(Rendering(**stage.config["rendering"]), datasets[name])
        return replace(stage, splits=datasets[name])

    return final.changed(read)


def fitted_to_data(final: Stage) -> Stage:
    """Fit each stage's stretch to its training images, and leave out a scene stage if there are no scene labels."""
    sources = (stage.config.get("init_from", {}).get("model") for stage in final.in_order())
    starting_models = [ModelFolder(source) for source in sources if isinstance(source, str | Path)]
    inherited = [Rendering(**model.config.get("rendering", {})) for model in starting_models]

    def fit(stage: Stage) -> Stage:
        rendering = fit_rendering(Rendering(**stage.config["rendering"]), stage.splits, inherited)
        stage = stage.with_keys(rendering=rendering)
        init_from = dict(stage.config.get("init_from", {}))
        source = init_from.pop("backbone", None)
        if isinstance(source, Stage) and source.config["task"] == "scene" and not has_scenes(source.splits):
            log("The data has no scene labels to tune on, so the pretrained backbone is used as it is.")
            return stage.with_keys(init_from=init_from)
        return stage

    return final.changed(fit)


def keyed(final: Stage, folders: Mapping[Stage, Path] | None = None) -> Stage:
    """Give each stage its fingerprint, its cache key and its cache folder, or the folder that ``folders`` names."""
    done: dict[Stage, Stage] = {}
    for original in final.in_order():
        stage = replace(original, config=original.config_with(done.__getitem__))
        fingerprint = _fingerprint(stage)
        key = digest([fingerprint, DATA_REVISION, stage.task.revision, [need.cache_key for need in stage.needs]])
        folder = (folders or {}).get(original) or cache_entry("stages", f"{stage.config['task']}-{key}")
        done[original] = replace(stage, fingerprint=fingerprint, cache_key=key, folder=folder)
    return done[final]


def _fingerprint(stage: Stage) -> dict[str, Any]:
    """Collect all that decides a stage's model. Keys at their defaults are left out, so a new key changes nothing."""
    defaults = stage.task.all_defaults()
    config = {key: value for key, value in stage.config.items() if key not in INCIDENTAL_KEYS}
    if "train_dataloader" in config and not config.get("augmentation"):  # Then loaders draw no random numbers.
        config["train_dataloader"] = {k: v for k, v in config["train_dataloader"].items() if k != "num_workers"}
    config = {key: value for key, value in config.items() if key not in defaults or value != defaults[key]}
    return {
        "config": _as_plain_data(with_file_digests(config, stage)),
        "data": digest(training_data(stage)),
        "plugins": {name: code_digests(part) for name, part in plugins_of(stage).items()},
        "processes": world_size(),  # Each brings a batch.
    }


def with_file_digests(config: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Copy a stage's config, with each path replaced by the hash of that file or folder."""

    def content(value: Any) -> Any:
        if isinstance(value, str) and (path := Path(value).expanduser()).exists():
            return content_digest(path)
        return value

    return map_paths(content, config, stage.task)


def training_data(stage: Stage) -> list[Any]:
    """List what a stage learns from and is validated on, with each image as its hash."""
    return [
        (split, content_digest(record.image), record.captions, record.scene, record.boxes)
        for split in ("train", "val")
        for record in stage.splits[split]
    ]


def plugins_of(stage: Stage) -> dict[str, type]:
    """Find the parts of plugins that decide a stage's model."""
    plugins = dict(plugin_parts({key: value for key, value in stage.config.items() if key not in INCIDENTAL_KEYS}))
    return plugins if origin(stage.task) == "modcap" else plugins | {stage.config["task"]: stage.task}


def _as_plain_data(value: Any) -> Any:
    """Copy part of a config as JSON would give it back. A prerequisite stands as its fingerprint."""
    if isinstance(value, Mapping):
        return {str(key): _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_plain_data, value))
    if isinstance(value, Stage):
        return value.fingerprint
    return value if isinstance(value, str | int | float | None) else repr(value)


def variant_key(stage: Stage) -> str:
    """Hash a stage's fingerprint less its seeds. The runs in one row of ``compare`` share that."""

    def without_seeds(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_seeds(item) for key, item in value.items() if key != "randomness"}
        return list(map(without_seeds, value)) if isinstance(value, list) else value

    return digest(without_seeds(stage.fingerprint))


@on_rank_zero
def is_cached(stage: Stage) -> bool:
    """Tell whether a stage's model is in the cache, or in a finished run from which the cache can take it."""
    return RunFolder(stage.folder).has_model() or offered_run(stage.folder) is not None


def prerequisites_to_run(stage: Stage) -> list[Stage]:
    """Give the stages that must be reused or trained before this one, in order. A reused one needs none of its own."""
    stages: list[Stage] = []
    for need in stage.needs:
        stages += [need] if is_cached(need) else [*prerequisites_to_run(need), need]
    return list(dict.fromkeys(stages))
