"""Running a step: its missing prerequisites, its own training, and its scores."""

import shutil
from functools import partial

import torch
from mmengine.runner import set_random_seed

from modcap.engine.leaks import digests_of, inherited_images
from modcap.engine.plan import Step
from modcap.engine.results import finish
from modcap.engine.runner import fit
from modcap.engine.runs import RunFolder
from modcap.models.training_images import TrainingImages
from modcap.utils.cache import making, offer_run, offered_run
from modcap.utils.console import log
from modcap.utils.devices import Compute
from modcap.utils.distributed import once, together
from modcap.utils.files import atomic, read_json, write_json
from modcap.utils.overwriting import own_model_files


def complete(step: Step, run: RunFolder, device: torch.device, started: float, pooled: bool = False) -> None:
    """Do all that ``run`` still lacks.

    Args:
        started: When the work on it began, by ``time.monotonic``.
        pooled: Whether it is a fold, whose results are pooled with those of others.
    """
    once(partial(_begin, step, run))
    if once(run.metrics.exists):
        return
    once(partial(_write_split, step, run))
    make_model(step, run, device)
    once(partial(_offer, step, run))
    finish(step, run, device, started, pooled)


def make_model(step: Step, run: RunFolder, device: torch.device) -> None:
    """Train the step's missing prerequisites and then its model, unless ``run`` has that."""
    once(partial(_begin, step, run))
    if not once(run.has_model):
        for need in step.needs:
            _train_prerequisite(need, device)
        _learn(step, run, device)


def _begin(step: Step, run: RunFolder) -> None:
    run.begin(step.name, step.keys.run, step.keys.cache, step.config)


def _write_split(step: Step, run: RunFolder) -> None:
    """``modcap test`` follows it. A fold's stages have trained on some of the dataset's own test split."""
    write_json(run.split, {split: [record.id for record in records] for split, records in step.splits.items()})


def _train_prerequisite(step: Step, device: torch.device) -> None:
    """Train a prerequisite in the cache, unless its model is there."""
    run = RunFolder(step.cache_folder)
    if once(run.has_model):
        log(f"Reusing {step.name} from {run.folder}")
        return
    if not once(step.is_cached):
        for need in step.needs:
            _train_prerequisite(need, device)
    with together(making(run.record)):
        if once(run.has_model):  # Another process made it while this one waited.
            log(f"Reusing {step.name} from {run.folder}")
        elif finished := once(partial(offered_run, run.folder)):
            log(f"Reusing {step.name} from {finished}")
            once(partial(_copy_to_cache, step, RunFolder(finished)))
        else:
            once(partial(_begin, step, run))
            once(partial(_write_split, step, run))
            _learn(step, run, device)


def _learn(step: Step, run: RunFolder, device: torch.device) -> None:
    log(f"Training {step.name} on {device}, in {run.folder}")
    set_random_seed(step.config["randomness"]["seed"])
    learning = {split: step.splits[split] for split in ("train", "val")}
    task = step.task(step.config, learning, Compute(device, step.config["precision"]))
    task.store_features(step.splits)
    history = fit(task, step.name, run.logs, run.checkpoint) if task.trains else {}
    task.after_training()
    own_images = TrainingImages(digests_of(learning["train"] if task.sees_training_images else []))
    task.training_images = own_images.joined(inherited_images(step.config, step.task))

    def export() -> None:
        write_json(run.history, history)
        task.export(run.model)
        run.checkpoint.unlink(missing_ok=True)

    once(export)


def _offer(step: Step, run: RunFolder) -> None:
    """Let a config that names this one as its prerequisite find the model, if today's code made it."""
    if run.read().get("cache_key") == step.keys.cache:
        offer_run(step.cache_folder, run.folder)


def _copy_to_cache(step: Step, finished: RunFolder) -> None:
    """The run that needs this model then keeps it, whatever becomes of the ``finished`` one."""
    shared = RunFolder(step.cache_folder)
    write_json(shared.record, finished.read())
    _write_split(step, shared)
    write_json(shared.history, read_json(finished.history))
    with atomic(shared.model) as copy:
        copy.mkdir()
        for name in own_model_files(finished.model):
            if (finished.model / name).exists():
                shutil.copyfile(finished.model / name, copy / name)
