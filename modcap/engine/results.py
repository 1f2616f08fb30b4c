"""This module finishes a run: it scores the model or pools the folds, and writes the report and the other results."""

import gzip
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from modcap.config.stages import Stage
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record, Splits
from modcap.data.splits import as_split, file_digest
from modcap.engine.evaluate import Scored, score
from modcap.engine.leaks import leak_notes
from modcap.engine.plan import variant_key
from modcap.engine.run_folder import RunFolder
from modcap.engine.tasks.caption import CaptionerTask
from modcap.errors import ConfigError
from modcap.inference.types import Attention, Caption
from modcap.metrics.predictions import write_predictions
from modcap.metrics.published_scores import published_scores
from modcap.metrics.scorers import Scorer, diversity
from modcap.models.folder import ModelFolder
from modcap.report.card import write_card
from modcap.report.page import Fold, write_report
from modcap.utils.console import log
from modcap.utils.devices import hardware
from modcap.utils.distributed import on_rank_zero
from modcap.utils.files import atomic, digest, read_json, write_json

_TRUSTWORTHY_SPLIT = 100  # With fewer images, a split gets a warning.


def finish(stage: Stage, run: RunFolder, device: torch.device, started: float, pooled: bool) -> None:
    """Score the held-out splits and, for a captioner, write what its readers and ``compare`` need."""
    config, results = stage.settings, dict[str, Scored]()
    shown = list(stage.splits)[-1]  # The report has this split's attention.
    for split in (split for split in stage.splits if split != "train"):
        log(f"Scoring the {split} split")
        if not pooled:
            _warn_if_small(split, len(stage.splits[split]))
        results[split] = score(run, config, stage.splits, split, device, run.predictions(split), split == shown)
    if pooled:
        _write_captions(run.captions, results[shown].captions)
    effort = {"minutes": (time.monotonic() - started) / 60, "hardware": hardware(device)}
    _write_results(stage, run, results, effort)


def _warn_if_small(split: str, images: int) -> None:
    if images < _TRUSTWORTHY_SPLIT:
        log(f"warning: the {split} split has only {images} images, so its scores are rough. The report has intervals.")


def _in_karpathy_form(splits: Splits) -> dict[str, Any]:
    images = [
        {"imgid": r.id, "filename": r.image.name, "split": split, "sentences": [{"raw": text} for text in r.captions]}
        | ({"grouped_by": r.group} if r.group else {})
        for split, records in splits.items()
        for r in records
    ]
    return {"images": images}


def _held_out_digest(splits: Splits) -> str:
    """Hash all that a run's scores depend on, apart from its model. The rows' order does not count."""
    held_out = (record for split, records in splits.items() if split != "train" for record in records)
    return digest(sorted(digest([r.split, file_digest(r), r.captions, r.scene, r.boxes]) for r in held_out))


def check_scores_hold(run: RunFolder, splits: Splits) -> None:
    """Refuse a finished run whose scores are of other images or references than ``splits`` has."""
    if not run.metrics.exists():
        return
    if scored_on := run.read().get("scored_on"):
        holds = scored_on == _held_out_digest(splits)
    else:  # A run of format 1 has only its references to go by.
        now = {split: [r._replace(group=None) for r in own] for split, own in splits.items() if split != "train"}
        holds = not run.references.exists() or read_json(run.references) == _in_karpathy_form(now)
    if not holds:
        raise ConfigError(
            f"{run.folder} is finished, and its test images or their references have changed since it was scored. "
            f"Score its model again with `modcap test {run.folder}`, or train it again with --overwrite."
        )


@on_rank_zero
def _write_results(stage: Stage, run: RunFolder, results: dict[str, Scored], effort: dict[str, Any]) -> None:
    """Write a captioner's summary, references, model card and report, and then any run's scores."""
    config = stage.settings
    scores = {split: result.scores for split, result in results.items()}
    notes = leak_notes([(stage.splits, run.model)])
    run.note(scored_on=_held_out_digest(stage.splits), score_notes=notes)
    if issubclass(stage.task, CaptionerTask):
        if not any(caption.text for caption in results["val"].captions):
            raise ConfigError(
                f"every caption of {run.model} is empty: it has diverged. Lower optim_wrapper.optimizer.lr."
            )
        training = [caption for record in stage.splits["train"] for caption in record.captions]
        variety = {split: diversity([c.text for c in result.captions], training) for split, result in results.items()}
        summary = {"recipe": variant_key(stage), "parameters": results["val"].parameters, "diversity": variety}
        write_json(run.summary, summary | effort)
        write_json(run.references, _in_karpathy_form({split: stage.splits[split] for split in results}))
        table = scores | published_scores(config["published"], config["dataset"]["type"])
        last = list(results)[-1]
        shown = last, stage.splits[last], results[last].captions, variety[last]
        folder = ModelFolder(run.model)
        write_card(folder, stage.name, config, stage.splits, scores, notes)
        # An ensemble shows images as its members do.
        config = config | {"rendering": folder.config["rendering"]}
        write_report(run.report, stage.name, config, read_json(run.history), table, notes, *shown)
    run.mark_finished(scores)


@on_rank_zero
def pool(run: RunFolder, stages: Sequence[Stage]) -> dict[str, dict[str, float]]:
    """Give the scores of the finished folds' ``stages``, and write what readers and ``compare`` need."""
    folds, config = run.folds(), stages[0].settings
    notes = leak_notes((stage.splits, fold.model) for stage, fold in zip(stages, folds, strict=True))
    run.note(score_notes=notes)
    if len(folds) == 1:
        return _take_results(run, folds[0])
    summaries = [read_json(fold.summary) for fold in folds]
    scorer, rendering = Scorer(config["metrics"], config.get("best_by")), Rendering(**config["rendering"])
    pooled, scores, variety = dict[str, list[Record]](), {}, {}
    for split in ("val", "test"):
        records = pooled[split] = as_split(split, chain(*(stage.splits[split] for stage in stages)))
        predicted = {row["image_id"]: row["caption"] for fold in folds for row in read_json(fold.predictions(split))}
        texts = [predicted[record.id] for record in records]
        _warn_if_small(split, len(records))
        write_predictions(run.predictions(split), records, texts)
        scores[split] = scorer.of_records(texts, records, rendering)
        # A caption is novel if the training split of its own fold lacks it.
        novel = [summary["diversity"][split]["novel"] for summary in summaries]
        variety[split] = diversity(texts, []) | {"novel": fmean(novel, [len(stage.splits[split]) for stage in stages])}

    run.write_split(pooled)
    write_json(run.references, _in_karpathy_form({"test": pooled["test"]}))
    summary = {
        "recipe": digest([variant_key(stage) for stage in stages]),
        "parameters": round(fmean(summary["parameters"] for summary in summaries)),
        "diversity": variety,
        "minutes": sum(summary["minutes"] for summary in summaries),
        "hardware": "; ".join(dict.fromkeys(summary["hardware"] for summary in summaries)),
        "splits": digest([fold.splits_digest() for fold in folds]),
    }
    write_json(run.summary, summary)

    captions, shown = dict[int | str, Caption](), []
    for stage, fold in zip(stages, folds, strict=True):
        captions |= zip((record.id for record in stage.splits["test"]), _read_captions(fold.captions), strict=True)
        link = fold.report.relative_to(run.folder).as_posix()
        shown.append(Fold(stage.splits, read_json(fold.history), read_json(fold.metrics)["test"], link))
    tested = pooled["test"], [captions[record.id] for record in pooled["test"]], variety["test"]
    write_report(run.report, stages[0].name, config, {}, scores, notes, "test", *tested, folds=shown)
    return scores


def _take_results(run: RunFolder, only: RunFolder) -> dict[str, dict[str, float]]:
    """Copy the results of a run's only fold into the run, as there is nothing to pool them with."""
    for file in only.results(only.splits()):
        if file.is_file() and file != only.metrics:
            with atomic(run.folder / file.name) as copy:
                shutil.copyfile(file, copy)
    return read_json(only.metrics)


@on_rank_zero
def _write_captions(path: Path, captions: Iterable[Caption]) -> None:
    """Keep a fold's test captions with their attention for the pooled report, which a later command may write."""
    with atomic(path) as partial, gzip.open(partial, "wt", compresslevel=1) as file:
        for caption in captions:
            arrays = [_as_lists(each) if isinstance(each, np.ndarray) else each for each in caption.attention or ()]
            print(json.dumps([caption.text, caption.confidence, caption.words, arrays]), file=file)


def _read_captions(path: Path) -> Iterator[Caption]:
    with gzip.open(path, "rt") as file:
        for text, confidence, words, arrays in map(json.loads, file):
            yield Caption(text, confidence, attention=_as_attention(*arrays) if arrays else None, words=tuple(words))


def _as_attention(grid: Any, regions: Any, boxes: Any, labels: Sequence[str] = (), scores: Any = None) -> Attention:
    """Rebuild what ``_write_captions`` wrote. A fold of an earlier release has neither labels nor scores."""
    grid, regions, boxes, scores = (each and _as_array(*each) for each in (grid, regions, boxes, scores))
    return Attention(grid, regions, boxes, tuple(labels), scores)


def _as_lists(array: np.ndarray) -> tuple[list[int], list[float]]:
    return list(array.shape), array.astype(float).round(5).ravel().tolist()


def _as_array(shape: list[int], values: list[float]) -> np.ndarray:
    return np.array(values).reshape(shape)
