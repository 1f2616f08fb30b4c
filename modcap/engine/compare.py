"""``modcap compare`` sets the scores of finished runs side by side."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from modcap.data.annotations.reading import read_annotations
from modcap.data.datasets.subset import whole_dataset
from modcap.data.records import Record, select_split
from modcap.engine.run_folder import RunFolder
from modcap.errors import ConfigError, summarize
from modcap.metrics.intervals import Groups, ImageScores, paired_p_value
from modcap.metrics.predictions import align, read_predictions
from modcap.metrics.scorers import display_name
from modcap.utils.files import digest, read_json

_SCORES = ("Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SigLIP", "RefSigLIP")


class Comparison(NamedTuple):
    title: str
    rows: list[dict[str, str]]


class _Result(NamedTuple):
    name: str
    folder: str
    seed: int
    parameters: int
    scores: dict[str, float]
    by_image: ImageScores
    groups: Groups
    folds: int
    splits: str | None
    notes: list[str]


def compare(runs: Sequence[RunFolder], split: str) -> list[Comparison]:
    """Make a table for each set of references. Runs that differ in their seed alone share a row.

    A cross-validated run counts once, with its folds pooled. A title says if the splits of its dataset's runs differ.
    """
    tables: dict[tuple[str, int, str], dict[str, list[_Result]]] = defaultdict(lambda: defaultdict(list))
    for run in {run.folder.resolve(): run for run in runs}.values():
        record = run.read()
        if not (run.metrics.exists() and run.summary.exists()):
            raise ConfigError(f"{run.folder} is not a finished run of a captioner. Finish it with --resume.")
        records, file = _scored_images(run, split), run.predictions(split)
        references = [r.captions for r in records]
        by_image = ImageScores(align(read_predictions(file), records, file), references)
        summary, config = read_json(run.summary), record["config"]
        result = _Result(
            name=record["name"],
            folder=run.folder.resolve().name,
            seed=config["randomness"]["seed"],
            parameters=summary["parameters"],
            scores=read_json(run.metrics)[split] | summary["diversity"][split],
            by_image=by_image,
            groups=[record.group for record in records],
            folds=len(run.folds()),
            splits=summary.get("splits") or (run.splits_digest() if run.split.exists() else None),
            notes=run.score_notes(),
        )
        dataset = whole_dataset(config["dataset"])["type"]
        tables[dataset, len(records), digest(references)][summary["recipe"]].append(result)

    tables_of = Counter(dataset for dataset, _, _ in tables)
    comparisons = []
    for (dataset, images, _), variants in tables.items():
        results = list(chain(*variants.values()))
        title = f"{dataset}, {split} split, {images} images"
        if counts := sorted({result.folds for result in results} - {0, 1}):
            title += f", pooled over {' or '.join(map(str, counts))} folds"
        if len({result.splits for result in results} - {None}) > 1:
            title += ". The runs' splits differ: they are scored on the same images, but were trained on different ones"
        if tables_of[dataset] > 1:
            title += f". The splits differ from those of other {dataset} tables, so scores do not compare across tables"
        for note in dict.fromkeys(note for result in results for note in result.notes):
            folders = [result.folder for result in results if note in result.notes]
            title += f". {note.rstrip('.')}" + (f" ({summarize(folders)})" if len(folders) < len(results) else "")
        comparisons.append(Comparison(title, _rows(list(variants.values()))))
    return comparisons


def _scored_images(run: RunFolder, split: str) -> list[Record]:
    records = read_annotations(run.references)
    if len(run.folds()) > 1:  # Every image is a test image, and some are another fold's validation images too.
        validated = set(read_json(run.split)["val"])
        records += [record._replace(split="val") for record in records if record.id in validated]
    return select_split(records, split, run.folder)


def _rows(variants: list[list[_Result]]) -> list[dict[str, str]]:
    """Make a table row from each variant's runs, and test each row's CIDEr against the first row's."""
    # A seed that was run twice is one observation.
    variants = [list({result.seed: result for result in results}.values()) for results in variants]
    names = [results[0].name for results in variants]
    shared = [name for name in _SCORES if all(name in result.scores for results in variants for result in results)]
    groups = next((result.groups for result in chain(*variants) if any(result.groups)), ())  # A paired test needs one.
    samples = [np.mean([r.by_image.resampled(groups)["CIDEr"] for r in results], axis=0) for results in variants]
    rows = []
    for results, resampled in zip(variants, samples, strict=True):
        first = results[0]
        row = {
            "run": first.name if names.count(first.name) == 1 else f"{first.name} ({first.folder})",
            "seeds": str(len(results)),
            "parameters": f"{first.parameters / 1e6:.2f} M",
        }
        row |= {display_name(name): _mean_and_spread([r.scores[name] for r in results]) for name in shared}
        row["CIDEr 95 %"] = "{:.1f} to {:.1f}".format(*np.percentile(100 * resampled, [2.5, 97.5]))
        row |= {"CIDEr vs first": "", "p vs first": ""}
        if results is not variants[0]:
            gain = fmean(r.by_image.cider.mean() for r in results) - fmean(r.by_image.cider.mean() for r in variants[0])
            low, high = np.percentile(100 * (resampled - samples[0]), [2.5, 97.5])
            row["CIDEr vs first"] = f"{100 * gain:+.1f} ({low:+.1f} to {high:+.1f})"
            row["p vs first"] = f"{paired_p_value(resampled, samples[0]):.3f}"
        for name in ("distinct", "novel"):
            row[f"{name} %"] = f"{100 * fmean(r.scores[name] for r in results):.0f}"
        rows.append(row)
    return rows


def _mean_and_spread(values: list[float]) -> str:
    return f"{100 * fmean(values):.1f}" + (f" ± {100 * stdev(values):.1f}" if len(values) > 1 else "")
