"""Training from a config to a scored model folder, and scoring it again."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import set_random_seed

from modcap.console import log
from modcap.data.records import Splits, read_splits
from modcap.devices import Compute, pick_device
from modcap.downloads import fetch_all
from modcap.engine.prediction import caption_batch, model_batches, predict_all
from modcap.engine.runner import BATCH_SIZE, check_runner, fit
from modcap.engine.runs import Run
from modcap.engine.stages import Stage, resolve
from modcap.engine.tasks import TASKS
from modcap.errors import ConfigError, suggest
from modcap.files import atomic, locked, read_json, write_json
from modcap.inference.captioner import Captioner
from modcap.inference.results import Caption
from modcap.metrics.predictions import write_predictions
from modcap.metrics.published import published_scores
from modcap.metrics.scorers import Scorer
from modcap.models.folder import ModelFolder
from modcap.registry import DATASETS
from modcap.report.page import write_report


def train(
    config: str,
    options: Mapping[str, Any] | None = None,
    work_dir: Path | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    """Run the missing prerequisites of ``config``, then the config itself."""
    chosen = pick_device(device)
    stage = resolve(config, options or {})
    run = Run(work_dir or Path("runs", f"{stage.name.replace('/', '-')}-seed{stage.config['randomness'].get('seed')}"))
    run.refuse_unless(resume or overwrite)
    _check(stage, chosen)
    with locked(run.record):
        run.claim(stage.name, stage.key, stage.settings(), resume, overwrite)
        if not run.metrics.exists():
            if not run.model.exists():
                for prerequisite in stage.prerequisites():
                    _provide(prerequisite, chosen)
                _learn(stage, run, chosen)
            _share(stage, run)
            _finish(stage, run, chosen)
    return run


def _check(final: Stage, device: torch.device) -> None:
    """Find every mistake and every missing file before the first stage starts."""
    resources = []
    for stage in (final, *final.prerequisites()):
        try:
            check_runner(stage.config)
            Compute(device, stage.config["precision"])
            resources += stage.dataset.downloads() + stage.task.check(stage.config)
        except ConfigError as error:
            raise ConfigError(f"{stage.name}: {error}") from error
    fetch_all(resources)


def _provide(stage: Stage, device: torch.device) -> None:
    run = Run(stage.cache_folder)
    with locked(run.record):
        if run.model.exists():
            log(f"Reusing {stage.name} from {run.folder}")
        else:
            run.claim(stage.name, stage.key, stage.settings(), resume=True, overwrite=False)
            _learn(stage, run, device)


def _learn(stage: Stage, run: Run, device: torch.device) -> None:
    log(f"Training {stage.name} on {device}, in {run.folder}")
    set_random_seed(stage.config["randomness"]["seed"])
    learning = {split: stage.splits[split] for split in ("train", "val")}
    task = stage.task(stage.settings(), learning, Compute(device, stage.config["precision"]))
    write_json(run.history, fit(task, stage.name, run.folder))
    task.export(run.model)
    run.checkpoint.unlink()


def _share(stage: Stage, run: Run) -> None:
    """Put the model where a config that names this one as its prerequisite will find it."""
    shared = Run(stage.cache_folder)
    with locked(shared.record):
        if not shared.model.exists():
            with atomic(shared.model) as copy:
                shutil.copytree(run.model, copy)


def _finish(stage: Stage, run: Run, device: torch.device) -> None:
    """Score the held-out splits and, for a captioner, write its predictions and its report on the last."""
    scores, config = {}, stage.settings()
    for split in (split for split in ("val", "test") if split in stage.splits):
        log(f"Scoring the {split} split")
        scores[split], captions = _score(run, config, stage.splits, split, device, run.predictions(split))
    if captions:
        published = published_scores(config["published"], config["dataset"]["type"])
        history = read_json(run.history)
        write_report(run.report, stage.name, config, history, scores | published, split, stage.splits, captions)
    write_json(run.metrics, scores)


def test(run: Run, split: str, device: str | None = None, output: Path | None = None) -> dict[str, float]:
    """Score a finished run's model on one split of its dataset."""
    config = run.read()["config"]
    if not run.model.exists():
        raise ConfigError(f"{run.folder} has no model yet. Finish it with: modcap train ... --resume")
    dataset = DATASETS.build(config["dataset"], "dataset")
    fetch_all(dataset.downloads())
    splits = read_splits(dataset)
    if split not in splits:
        raise ConfigError(f'{config["dataset"]["type"]} has no split "{split}". {suggest(split, splits)}')
    return _score(run, config, splits, split, pick_device(device), output)[0]


def _score(
    run: Run, config: dict[str, Any], splits: Splits, split: str, device: torch.device, output: Path | None
) -> tuple[dict[str, float], list[Caption]]:
    """Through the exported folder, so that the scores are those of what the user is given."""
    compute, records = Compute(device, config["precision"]), splits[split]
    batch_size = config["val_dataloader"].get("batch_size", BATCH_SIZE)
    if config["task"] != "caption":
        task = TASKS[config["task"]](config, splits, compute).to(device).eval()
        task.held_out = split
        ModelFolder(run.model).load_into(task.model)
        return task.score(predict_all(task.predict, task.batches(split), compute, batch_size), records), []
    captioner, scorer = Captioner.load(run.model, device=str(device)), Scorer(config["metrics"])
    batches = model_batches(captioner.model, records, compute)
    set_random_seed(config["randomness"]["seed"])  # The search may sample.
    captions = predict_all(partial(caption_batch, captioner, attention=True), batches, compute, batch_size)
    texts = [caption.text for caption in captions]
    if output:
        write_predictions(output, records, texts)
    return scorer(texts, [record.captions for record in records]), captions
