"""Training from a config to a scored model folder, and scoring it again."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import set_random_seed

from modcap.console import log
from modcap.data.records import Record, read_splits, select_split
from modcap.devices import Compute, pick_device
from modcap.downloads import fetch_all
from modcap.engine.prediction import caption_records
from modcap.engine.runner import BATCH_SIZE, check_runner, fit
from modcap.engine.runs import Run
from modcap.engine.stages import Stage, resolve
from modcap.errors import ConfigError
from modcap.files import atomic, locked, read_json, write_json
from modcap.inference.captioner import Captioner
from modcap.metrics.predictions import write_predictions
from modcap.metrics.scorers import Scorer
from modcap.registry import DATASETS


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
            write_json(run.metrics, _final_scores(stage, run, chosen))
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
            with atomic(shared.model) as partial:
                shutil.copytree(run.model, partial)


def _final_scores(stage: Stage, run: Run, device: torch.device) -> dict[str, dict[str, float]]:
    if stage.config["task"] != "caption":
        best = max(reversed(read_json(run.history)["val"]), key=lambda epoch: epoch[stage.task.best_by])
        return {"val": {name: value for name, value in best.items() if name != "epoch"}}
    scores = {}
    for split in ("val", "test"):
        if split in stage.splits:
            log(f"Scoring the {split} split")
            captions, scores[split] = _score(run, stage.config, stage.splits[split], device)
            write_predictions(run.predictions(split), stage.splits[split], captions)
    return scores


def test(run: Run, split: str, device: str | None = None, output: Path | None = None) -> dict[str, float]:
    """Score a finished run's model on one split of its dataset."""
    config = run.read()["config"]
    if not run.model.exists():
        raise ConfigError(f"{run.folder} has no model yet. Finish it with: modcap train ... --resume")
    dataset = DATASETS.build(config["dataset"], "dataset")
    fetch_all(dataset.downloads())
    everything = [record for records in read_splits(dataset).values() for record in records]
    records = select_split(everything, split, config["dataset"]["type"])
    captions, scores = _score(run, config, records, pick_device(device))
    if output:
        write_predictions(output, records, captions)
    return scores


def _score(
    run: Run, config: Mapping[str, Any], records: list[Record], device: torch.device
) -> tuple[list[str], dict[str, float]]:
    """Through the exported folder, so that the scores are those of what the user is given."""
    captioner, scorer = Captioner.load(run.model, device=str(device)), Scorer(config["metrics"])
    batch_size = config["val_dataloader"].get("batch_size", BATCH_SIZE)
    captions = caption_records(captioner, records, Compute(device, config["precision"]), batch_size)
    return captions, scorer(captions, [record.captions for record in records])
