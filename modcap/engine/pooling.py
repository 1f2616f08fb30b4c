"""Scoring the predictions of all the folds together."""

import shutil
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from modcap.data.records import Record
from modcap.data.rendering import Rendering
from modcap.data.splits import as_split
from modcap.engine.fold_captions import read_captions
from modcap.engine.leaks import leak_notes
from modcap.engine.plan import Step
from modcap.engine.results import warn_if_small, write_references
from modcap.engine.runs import RunFolder
from modcap.inference.results import Caption
from modcap.metrics.diversity import diversity
from modcap.metrics.predictions import write_predictions
from modcap.metrics.scorers import Scorer
from modcap.report.page import Fold, write_report
from modcap.utils.files import atomic, digest, read_json, write_json


def pool(run: RunFolder, steps: Sequence[Step]) -> dict[str, dict[str, float]]:
    """Give the scores of the finished folds' ``steps``, and write what readers and ``compare`` need."""
    folds, config = run.folds(), steps[0].config
    notes = leak_notes((step.splits, fold.model) for step, fold in zip(steps, folds, strict=True))
    run.note(score_notes=notes)
    if len(folds) == 1:
        return _take_results(run, folds[0])
    summaries = [read_json(fold.summary) for fold in folds]
    scorer, rendering = Scorer(config["metrics"], config.get("best_by")), Rendering(**config["rendering"])
    pooled, scores, variety = dict[str, list[Record]](), {}, {}
    for split in ("val", "test"):
        records = pooled[split] = as_split(split, chain(*(step.splits[split] for step in steps)))
        said = {row["image_id"]: row["caption"] for fold in folds for row in read_json(fold.predictions(split))}
        texts = [said[record.id] for record in records]
        warn_if_small(split, len(records))
        write_predictions(run.predictions(split), records, texts)
        scores[split] = scorer.of_records(texts, records, rendering)
        # A caption is novel if the training split of its own fold lacks it.
        novel = [summary["diversity"][split]["novel"] for summary in summaries]
        variety[split] = diversity(texts, []) | {"novel": fmean(novel, [len(step.splits[split]) for step in steps])}

    write_json(run.split, {split: [record.id for record in records] for split, records in pooled.items()})
    write_references(run, {"test": pooled["test"]})
    summary = {
        "recipe": digest([step.keys.recipe for step in steps]),
        "parameters": round(fmean(summary["parameters"] for summary in summaries)),
        "diversity": variety,
        "minutes": sum(summary["minutes"] for summary in summaries),
        "hardware": "; ".join(dict.fromkeys(summary["hardware"] for summary in summaries)),
        "splits": digest([fold.splits_digest() for fold in folds]),
    }
    write_json(run.summary, summary)

    captions, shown = dict[int | str, Caption](), []
    for step, fold in zip(steps, folds, strict=True):
        captions |= zip((record.id for record in step.splits["test"]), read_captions(fold.captions), strict=True)
        link = fold.report.relative_to(run.folder).as_posix()
        shown.append(Fold(step.splits, read_json(fold.history), read_json(fold.metrics)["test"], link))
    tested = pooled["test"], [captions[record.id] for record in pooled["test"]], variety["test"]
    write_report(run.report, steps[0].name, config, {}, scores, notes, "test", *tested, folds=shown)
    return scores


def _take_results(run: RunFolder, only: RunFolder) -> dict[str, dict[str, float]]:
    """One fold has nothing to be pooled with, so its results are the run's."""
    for file in only.results(only.splits()):
        if file.is_file() and file != only.metrics:
            with atomic(run.folder / file.name) as copy:
                shutil.copyfile(file, copy)
    return read_json(only.metrics)
