"""A run is scored from its saved model folder, so that the scores are those of the model that the user gets."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.runner import set_random_seed

from modcap.data.audit import read_splits
from modcap.data.records import Splits
from modcap.downloads.resources import Download, fetch_all
from modcap.engine.leaks import leak_notes
from modcap.engine.prediction import caption_batch, model_batches, predict_all
from modcap.engine.run_folder import RunFolder
from modcap.engine.runner.config import BATCH_SIZE
from modcap.engine.tasks.caption import CaptionerTask
from modcap.errors import ConfigError, DataError, suggest, summarize
from modcap.inference.backends.loading import load_model
from modcap.inference.types import Caption
from modcap.metrics.predictions import write_predictions
from modcap.metrics.scorers import Scorer
from modcap.models.cpu import PackedWeights
from modcap.models.folder import ModelFolder
from modcap.registry import DATASETS, find_task
from modcap.utils.devices import Compute, pick_device
from modcap.utils.distributed import join_processes, on_rank_zero
from modcap.utils.files import read_json
from modcap.utils.overwriting import check_may_write, keep_receipt


class Scored(NamedTuple):
    """One split's scores. Only a captioner has ``captions`` and a count of ``parameters``."""

    scores: dict[str, float]
    captions: tuple[Caption, ...] = ()
    parameters: int = 0


def score(
    run: RunFolder,
    config: dict[str, Any],
    splits: Splits,
    split: str,
    device: torch.device,
    output: Path | None,
    attention: bool = False,
) -> Scored:
    """Score the run's model on ``split``, and write a captioner's predictions to ``output``, if that is given."""
    compute = Compute(device, config["precision"])
    batch_size = config["val_dataloader"].get("batch_size", BATCH_SIZE)
    if not issubclass(kind := find_task(config["task"]), CaptionerTask):
        task = kind(config, splits, compute).to(device).eval()
        task.held_out = split
        ModelFolder(run.model).load_into(task.model)
        results = predict_all(task.predict, task.batches(split), compute, batch_size)
        return Scored(task.score(results, task.splits[split]))

    backend, records = load_model(run.model, str(device), compute.precision), splits[split]
    scorer = Scorer(config["metrics"], config.get("best_by"))
    batches = model_batches(backend, records, compute, to_caption=True)
    set_random_seed(config["randomness"]["seed"])  # The search may sample.
    with PackedWeights(backend.model.parameters()).in_use():
        captions = predict_all(partial(caption_batch, backend, attention=attention), batches, compute, batch_size)
    texts = [caption.text for caption in captions]
    parameters = sum(parameter.numel() for parameter in backend.model.parameters())

    @on_rank_zero
    def write_and_score() -> dict[str, float]:
        if output:
            write_predictions(output, records, texts)
        return scorer.of_records(texts, records, backend.rendering, str(device))

    return Scored(write_and_score(), tuple(captions), parameters)


def score_run(
    run: RunFolder,
    split: str,
    device: str | None = None,
    output: Path | None = None,
    precision: str | None = None,
    overwrite: bool = False,
) -> tuple[dict[str, float], list[str]]:
    """Score a finished run's model on one split of its dataset, as that was split for the run. Give the notes too."""
    config = run.read()["config"] | ({"precision": precision} if precision else {})
    if run.folds():
        raise ConfigError(
            f"{run.folder} has no one model to test, as it was run with --folds or --refit. Its scores are in "
            f"{run.metrics.name}. To score a fold again, name its folder, such as {run.fold(1).folder}."
        )
    if not run.has_model():
        raise ConfigError(f"{run.folder} has no model yet. Finish it with: modcap train ... --resume")
    dataset = DATASETS.build(config["dataset"], "dataset")
    fetch_all(dataset.downloads())
    splits = read_splits(dataset)
    if output:
        inputs = [getattr(dataset, "annotations", None), *(record.image for own in splits.values() for record in own)]
        inputs += [file.destination for file in dataset.downloads() if isinstance(file, Download)]
        check_may_write(output, "--output", overwrite, inputs)
    if run.split.exists():
        by_id = {record.id: record for records in splits.values() for record in records}
        saved = read_json(run.split)
        if gone := [key for key in saved.get(split, []) if key not in by_id]:
            raise DataError(f"the dataset has lost images of the run's {split} split: {summarize(gone)}.")
        splits = {name: [by_id[key] for key in keys if key in by_id] for name, keys in saved.items()}
    if split not in splits:
        raise ConfigError(f'{config["dataset"]["type"]} has no split "{split}". {suggest(split, splits)}')
    chosen = pick_device(join_processes(device), make_current=True)
    scores = score(run, config, splits, split, chosen, output).scores
    if output:
        keep_receipt(output)
    return scores, leak_notes([({"train": splits["train"], split: splits[split]}, run.model)])
