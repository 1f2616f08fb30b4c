"""``modcap.train``: from a config to a scored model folder."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.dist import barrier

from modcap.downloads import fetch_all
from modcap.engine.cross_validation import CrossValidation
from modcap.engine.leaks import without_leaks
from modcap.engine.plan import check
from modcap.engine.resolve import resolve
from modcap.engine.resuming import with_stored_split
from modcap.engine.runs import RunFolder
from modcap.engine.single_run import SingleRun
from modcap.engine.stage_data import read_data
from modcap.errors import ConfigError
from modcap.models.folder import ModelFolder
from modcap.utils.cache import claiming
from modcap.utils.devices import pick_device
from modcap.utils.distributed import launched, once, together
from modcap.utils.files import locked, read_json, remove
from modcap.utils.hub import pinned_commits
from modcap.utils.nested import map_leaves
from modcap.utils.plugins import import_plugin

Work = SingleRun | CrossValidation


@dataclass(frozen=True)
class Run:
    """The result of ``modcap.train``.

    Attributes:
        folder: The run's folder, with its predictions and ``report.html``.
        model: The model's folder, which ``Captioner.load`` opens. With folds and no refit, it is the first fold's.
        metrics: Each held-out split's scores, as in ``metrics["val"]["CIDEr"]``. With folds, they are pooled. A dry
            run has none.
        config: The config with its options and defaults.
        stages: Each stage's name in order, with what is done for it: ``"train"``, ``"resume"`` or ``"reuse"``.
        notes: What must be said beside the scores, such as how many test images have a copy in the training split.
    """

    folder: Path
    model: Path
    metrics: dict[str, dict[str, float]]
    config: dict[str, Any]
    stages: list[tuple[str, str]]
    notes: Sequence[str] = ()


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    images: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    skip_missing: bool = False,
    init_from: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    work_dir: str | Path | None = None,
    device: str | None = None,
    plugins: Sequence[str | Path] = (),
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    folds: int | None = None,
    refit: bool = False,
) -> Run:
    """Train a config, after those of its prerequisites that are not in the cache, and score the model.

    Args:
        config: A config file, or a shipped config such as ``"pcsftr/ucm"``.
        data: An annotation file to train on, in place of the config's dataset.
        images: The folder of its images; by default the file's own.
        columns: The names of its columns by role, where they are not recognised. Images with one value in the
            ``group`` column stay in one split.
        skip_missing: Leave out its images that are not found.
        init_from: A model to fine-tune.
        options: Config keys to override, as in ``{"train_cfg.max_epochs": 2, "randomness.seed": 1}``.
        work_dir: The run's folder; by default ``runs/CONFIG-seedN``.
        device: By default a CUDA GPU if there is one, and else the CPU.
        plugins: One-file plugins to import.
        resume: Go on from the last validation. A finished run is left as it is.
        overwrite: Replace the run that the folder holds, once the new one is whole.
        dry_run: Check the config and read the data, but train nothing and fetch no weights.
        folds: Cross-validate with this many folds, in place of the dataset's own splits. Every image is tested once.
        refit: After scoring, train the run's model on all the images, to the epoch that validation chose.

    Raises:
        ModcapError: The config or the data has a mistake, or the folder is not free.
    """
    started = time.monotonic()
    if resume and overwrite:
        raise ConfigError("a run is either resumed or overwritten, not both.")
    if folds is not None and not (isinstance(folds, int) and folds >= 2):
        raise ConfigError(f"--folds takes a whole number from 2, not {folds!r}.")
    for plugin in plugins:
        import_plugin(plugin)
    options = (
        _fine_tuning(init_from)
        | _own_data(data, images, columns, skip_missing)
        | map_leaves(_path_as_text, options or {})
    )
    stage = resolve(config, options)
    kind = f"-{folds}folds" if folds else "-refit" if refit else ""
    default_name = f"{stage.name.replace('/', '-')}{kind}-seed{stage.config['randomness'].get('seed')}"
    run = RunFolder(Path(work_dir or Path("runs", default_name)))
    run.check_free(resume or overwrite, with_folds=bool(folds or refit))

    # A run goes on with the frozen weights that it began with, whatever the Hub has now.
    commits = run.read().get("commits", {}) if resume and run.has_work() else None
    claim = nullcontext() if dry_run else claiming(run.folder)
    with launched(pick_device(device)) as chosen, pinned_commits(commits), claim:
        datasets, weights = check(stage)
        fetch_all(datasets if dry_run else [*datasets, *weights])
        splits = read_data(stage)
        begun = run.replacement if run.replacement.has_work() else run
        began_in_format_1 = resume and begun.has_work() and begun.read()["format_version"] == 1
        if not folds:
            splits = with_stored_split(begun, stage, splits) if began_in_format_1 else without_leaks(stage, splits)
        work: Work = (
            CrossValidation(stage, splits, options, folds, refit, began_in_format_1)
            if folds or refit
            else SingleRun.planned(stage, splits, options)
        )
        if dry_run:
            return _outline(run, *_work_and_folder(run, work, resume, overwrite), overwrite)
        with together(locked(run.record)):
            once(lambda: run.check_free(resume or overwrite, splits[stage], with_folds=bool(folds or refit)))
            once(run.take_replacement)
            if overwrite:
                once(lambda: remove(run.replacement.folder))
            work, target = _work_and_folder(run, work, resume, overwrite)
            outline = _outline(run, work, target, overwrite)
            barrier()  # Every process has looked at the folder before the first writes to it.
            work.complete(target, chosen, started)
            once(run.take_replacement)
            return replace(outline, model=work.model(run), metrics=read_json(run.metrics), notes=run.score_notes())


def _work_and_folder(run: RunFolder, work: Work, resume: bool, overwrite: bool) -> tuple[Work, RunFolder]:
    """The work to do, and the folder to do it in."""
    if overwrite:
        return work, run.replacement if run.has_work() else run
    # A replacement that has nothing to show yet must not hide the work of the run itself.
    for begun in (run.replacement, run) if run.replacement.has_work() else (run,):
        if resume and begun.is_run() and (resumed := work.resumed(begun)):
            return resumed, begun
    if not run.has_work():
        return work, run
    raise ConfigError(
        f"{run.folder} was trained with another config, seed, data or number of processes or folds, so it cannot be "
        "resumed. Repeat the first command, or pass another --work-dir."
    )


def _outline(run: RunFolder, work: Work, target: RunFolder, overwrite: bool) -> Run:
    """What is about to be done."""
    return Run(run.folder, work.model(run), {}, work.config, work.outline(None if overwrite else target))


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _own_data(
    data: str | Path | None, images: str | Path | None, columns: Mapping[str, str] | None, skip_missing: bool
) -> dict[str, Any]:
    """The options that the arguments about a user's own data stand for."""
    if data is None:
        if images or columns or skip_missing:
            raise ConfigError(
                "--images, --columns, --group-by and --skip-missing describe the file that --data names. Add it."
            )
        return {}
    annotations, folder = (str(Path(name).expanduser().absolute()) if name else None for name in (data, images))
    arguments = {
        "annotations": annotations,
        "images": folder,
        "columns": dict(columns or {}),
        "skip_missing": skip_missing,
    }
    return {"dataset": {"type": "Custom", **arguments}}


def _fine_tuning(folder: str | Path | None) -> dict[str, Any]:
    """The options that ``init_from`` stands for."""
    if folder is None:
        return {}
    stored = ModelFolder(folder)
    return {
        "model": stored.architecture(),
        "init_from": {"model": str(stored.path.absolute())},
        "vocabulary.grow": True,
        "rendering": stored.config.get("rendering", {}),
    }
