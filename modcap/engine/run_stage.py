"""This module runs a stage: it trains the missing prerequisites and then the stage's model, and scores that."""

import gc
import shutil

import torch
from mmengine.runner import set_random_seed

from modcap.config.stages import Stage
from modcap.engine.leaks import digests_of, inherited_images
from modcap.engine.plan import is_cached, prerequisites_to_run
from modcap.engine.results import finish
from modcap.engine.run_folder import RunFolder
from modcap.engine.runner.runner import fit
from modcap.engine.tasks.base import Task
from modcap.models.folder import TrainingImages
from modcap.utils.cache import making, offer_run, offered_run
from modcap.utils.console import log
from modcap.utils.devices import Compute
from modcap.utils.distributed import held_by_rank_zero, on_rank_zero
from modcap.utils.files import atomic, read_json, write_json
from modcap.utils.overwriting import own_model_files

Outline = list[tuple[str, str]]  # Each stage's name, with "train", "resume" or "reuse".


def outline(stage: Stage, run: RunFolder | None) -> Outline:
    """Say what is done for a stage and its prerequisites. ``run`` has the work so far, if any counts."""
    action = _action(run) if run else "train"
    needs = [] if action == "reuse" else prerequisites_to_run(stage)
    earlier = [(need.name, "reuse" if is_cached(need) else _action(RunFolder(need.folder))) for need in needs]
    return [*earlier, (stage.name, action)]


def _action(run: RunFolder) -> str:
    if run.has_model():
        return "reuse"
    return "resume" if run.checkpoint.exists() else "train"


def complete(stage: Stage, run: RunFolder, device: torch.device, started: float, pooled: bool = False) -> None:
    """Train and score ``run``, which has been begun, and skip whatever it has done already.

    Args:
        started: When the work on it began, by ``time.monotonic``.
        pooled: Whether it is a fold, whose results are pooled with those of others.
    """
    if run.is_finished():
        return
    run.write_split(stage.splits)
    make_model(stage, run, device)
    _offer(stage, run)
    finish(stage, run, device, started, pooled)


def make_model(stage: Stage, run: RunFolder, device: torch.device) -> None:
    """Train the stage's missing prerequisites and then its model, unless ``run`` has that."""
    if not run.has_model():
        for need in prerequisites_to_run(stage):
            _provide(need, device)
        _train(stage, run, device)


def _provide(stage: Stage, device: torch.device) -> None:
    """See that a prerequisite's model is in the cache. Its own prerequisites are there already."""
    run = RunFolder(stage.folder)
    if not run.has_model():
        with held_by_rank_zero(making(run.record)):
            # Another process may have made it while this one waited.
            if not (run.has_model() or _copy_from_finished_run(stage)):
                run.begin(stage)
                run.write_split(stage.splits)
                _train(stage, run, device)
                return
    log(f"Reusing {stage.name} from {run.folder}")


def _train(stage: Stage, run: RunFolder, device: torch.device) -> None:
    log(f"Training {stage.name} on {device}, in {run.folder}")
    config = stage.settings
    set_random_seed(config["randomness"]["seed"])
    learning = {split: stage.splits[split] for split in ("train", "val")}
    task = stage.task(config, learning, Compute(device, config["precision"]))
    task.store_features(stage.splits)
    history = fit(task, stage.name, run.logs, run.checkpoint) if task.trains else {}
    task.after_training()
    _export(task, history, run)
    del task
    if device.type == "cuda":
        gc.collect()  # The Runner's reference cycles would keep this model on the GPU, beside the next one.


@on_rank_zero
def _export(task: Task, history: object, run: RunFolder) -> None:
    own_images = TrainingImages(digests_of(task.splits["train"] if task.sees_training_images else []))
    task.training_images = own_images.joined(inherited_images(task.config, type(task)))
    write_json(run.history, history)
    task.export(run.model)
    run.checkpoint.unlink(missing_ok=True)


@on_rank_zero
def _offer(stage: Stage, run: RunFolder) -> None:
    """Let a config that names this one as its prerequisite find the model, if today's code made it."""
    if run.read().get("cache_key") == stage.cache_key:
        offer_run(stage.folder, run.folder)


@on_rank_zero
def _copy_from_finished_run(stage: Stage) -> bool:
    """Copy a stage's model into the cache, if a run has it. It then stays, whatever becomes of that run."""
    if (folder := offered_run(stage.folder)) is None:
        return False
    finished, cached = RunFolder(folder), RunFolder(stage.folder)
    write_json(cached.record, finished.read())
    cached.write_split(stage.splits)
    write_json(cached.history, read_json(finished.history))
    with atomic(cached.model) as copy:
        copy.mkdir()
        for name in own_model_files(finished.model):
            if (finished.model / name).exists():
                shutil.copyfile(finished.model / name, copy / name)
    return True
