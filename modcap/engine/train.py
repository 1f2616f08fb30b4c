"""This module carries out ``modcap.train``: it plans a run, chooses its folder, and trains it or each of its folds."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from modcap.config.stages import Stage, resolve
from modcap.downloads.hub import commits_in_use, pinned_commits
from modcap.downloads.resources import Resource, fetch_all, pending_downloads
from modcap.engine import cross_validation, migration
from modcap.engine.api import Run
from modcap.engine.leaks import without_leaks
from modcap.engine.plan import check, fitted_to_data, keyed, with_data
from modcap.engine.resume import OtherRunError, request_record, resumed, stored_stage
from modcap.engine.run_folder import RunFolder
from modcap.engine.run_stage import complete, outline
from modcap.engine.runner.config import train_loader_config
from modcap.utils.cache import claiming
from modcap.utils.console import log
from modcap.utils.devices import pick_device
from modcap.utils.distributed import barrier, held_by_rank_zero, join_processes
from modcap.utils.files import locked, read_json


@dataclass(frozen=True)
class Request:
    """What ``modcap.train`` is asked to do. The attributes are its arguments."""

    config: str | Path
    options: Mapping[str, Any]
    work_dir: str | Path | None
    device: str | None
    resume: bool
    overwrite: bool
    dry_run: bool
    folds: int | None
    refit: bool

    @property
    def fold_count(self) -> int:
        """The number of folds: 0 for a plain run, and 1 for a refit alone, which uses the dataset's own splits."""
        return self.folds or int(self.refit)


class _Plan(NamedTuple):
    """A stage with all its data; what is trained, which is that stage or a copy for each fold; and their weights."""

    stage: Stage
    planned: list[Stage]
    weights: list[Resource]


def carry_out(request: Request) -> Run:
    """Do all that the run still lacks, and give its results."""
    started = time.monotonic()
    stage = resolve(request.config, request.options)
    run = RunFolder(Path(request.work_dir or _default_folder(stage, request)))
    may_hold_work, with_folds = request.resume or request.overwrite, bool(request.fold_count)
    run.check_free(may_hold_work, with_folds=with_folds)
    device = pick_device(join_processes(request.device), make_current=True)

    begun = run.begun_runs() if request.resume else []
    # A run goes on with the frozen weights that it began with, whatever the Hub has now.
    commits = begun[0].read().get("commits", {}) if begun else None
    with pinned_commits(commits), nullcontext() if request.dry_run else claiming(run.folder):
        # A new run's mistakes are found before its folder is made.
        new_plan = None if begun else _plan(stage, request)
        with nullcontext() if request.dry_run else held_by_rank_zero(locked(run.record)):
            if not request.dry_run:
                run.take_replacement(give_up_unfinished=request.overwrite)
            if request.resume and (begun := run.begun_runs()):
                target, (stage, planned, weights) = _resume(stage, request, begun)
            else:
                stage, planned, weights = new_plan or _plan(stage, request)
                target = run.replacement if request.overwrite and run.has_work() else run
            run.check_free(may_hold_work, stage.splits, with_folds)
            result = _outlined(stage, planned, request, run, None if request.overwrite else target)
            if request.dry_run:
                return replace(result, downloads=pending_downloads(weights))

            barrier()  # Every process has looked at the folder before the first writes to it.
            notes = request_record(stage, request.options) | {"commits": commits_in_use()}
            target.begin(planned[0], **notes, **({"folds": len(planned)} if with_folds else {}))
            if with_folds:
                cross_validation.complete_folds(stage, planned, target, request.refit, device, started)
            else:
                complete(planned[0], target, device, started)
            run.take_replacement()
            model = _model_of(run, request)
            return replace(result, model=model, metrics=read_json(run.metrics), notes=run.score_notes())


def _default_folder(stage: Stage, request: Request) -> Path:
    kind = f"-{request.folds}folds" if request.folds else "-refit" if request.refit else ""
    return Path("runs", f"{stage.name.replace('/', '-')}{kind}-seed{stage.config['randomness'].get('seed')}")


def _plan(stage: Stage, request: Request, of_format_1: RunFolder | None = None) -> _Plan:
    """Check the stage, fetch what it needs, and read and divide its data."""
    datasets, weights = check(stage)
    fetch_all(datasets if request.dry_run else [*datasets, *weights])
    if request.fold_count:
        cross_validation.check_is_captioner(stage)
    stage = _with_batch_sizes(with_data(stage), pick_device(request.device).type)
    if request.folds:
        stage = stage.with_keys(published=None)  # Those scores are of the dataset's own test split.
        planned = cross_validation.divide(stage, request.folds, as_format_1=of_format_1 is not None)
    else:
        stage = migration.with_stored_split(stage, of_format_1) if of_format_1 else without_leaks(stage)
        planned = [cross_validation.with_division(stage, stage.splits) if request.refit else stage]
    return _Plan(stage, [keyed(fitted_to_data(each)) for each in planned], weights)


def _resume(requested: Stage, request: Request, begun: list[RunFolder]) -> tuple[RunFolder, _Plan]:
    """Give the first of the ``begun`` runs that this command goes on with, and the plan for it."""
    refusals = []
    for run in begun:
        for stage in filter(None, (requested, stored_stage(run, requested, request.options))):
            try:
                plan = _plan_for(run, stage, request)
            except OtherRunError as refusal:
                refusals.append(refusal)
                continue
            if stage is not requested:
                log(f"{run.folder} began with other settings of {stage.name}, and keeps them: see its run.json.")
            return run, plan
    raise refusals[-1]


def _plan_for(run: RunFolder, stage: Stage, request: Request) -> _Plan:
    """Plan ``stage`` as the continuation of ``run``, or raise ``OtherRunError`` if it is not."""
    if len(run.folds()) != request.fold_count:
        raise OtherRunError(run.folder, ["the number of folds"])
    plan = _plan(stage, request, run if run.read()["format_version"] == 1 else None)
    pairs = zip(plan.planned, run.folds() or [run], strict=True)
    return plan._replace(planned=[resumed(each, folder) if folder.has_work() else each for each, folder in pairs])


def _outlined(stage: Stage, planned: list[Stage], request: Request, run: RunFolder, so_far: RunFolder | None) -> Run:
    """Describe what is about to be done. ``so_far`` has the work that counts, if any does."""
    if request.fold_count:
        stages = cross_validation.outline_folds(stage, planned, so_far, request.refit)
    else:
        stages = outline(planned[0], so_far)
    return Run(run.folder, _model_of(run, request), {}, planned[0].settings, stages)


def _with_batch_sizes(final: Stage, device_type: str) -> Stage:
    """Settle each batch size that depends on the device, so that the fingerprint and ``run.json`` hold the number."""

    def settle(stage: Stage) -> Stage:
        if not stage.task.trains:
            return stage
        images = len(stage.splits["train"])
        return stage.with_keys(train_dataloader=train_loader_config(stage.config, device_type, images))

    return final.changed(settle)


def _model_of(run: RunFolder, request: Request) -> Path:
    has_own_model = request.refit or not request.folds or run.has_model()
    return run.model if has_own_model else run.fold(1).model
