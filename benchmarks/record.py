"""Train the configs that result files describe, and write their scores into those files.

python benchmarks/record.py RUNS_DIR results/ablations/*.json

A file gives a `label`, the arguments of `modcap train`, the `seeds` and the `splits` to report. It may name a file
beside it to be tested `against`, which is then trained too, and a `published` method and dataset. With
`"timed": false`, as for runs that shared their machine, its table gets no times. Finished runs are kept.

With `--folds K` among its arguments, a row's scores are the pooled ones, and the file also gets each fold's. The file
that it is tested against needs the same `--folds`.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from modcap.data.audit import read_splits
from modcap.engine.compare import compare
from modcap.engine.run_folder import RunFolder
from modcap.metrics.predictions import align, read_predictions
from modcap.metrics.scorers import Scorer
from modcap.registry import DATASETS
from modcap.utils.files import read_json

SHUFFLES = 20


def trained(file: Path, folder: Path) -> list[RunFolder]:
    """A result file's runs, finished. They are named after their arguments, so a row in two tables trains once."""
    result, runs = read_json(file), []
    name = re.sub(r"[^\w.=]+", "-", result["train"])
    for seed in result["seeds"]:
        runs.append(run := RunFolder(folder / f"{name}-seed{seed}"))
        arguments = [*result["train"].split(), "--seed", str(seed), "--work-dir", str(run.folder), "--resume"]
        # Its table of scores is hidden, as it has the test split's even while a config is being chosen.
        subprocess.run([sys.executable, "-m", "modcap", "train", *arguments], check=True, stdout=subprocess.DEVNULL)
    return runs


def specific(run: RunFolder) -> float:
    """The validation CIDEr that is lost when captions are shuffled among the images of each scene."""
    splits = read_splits(DATASETS.build(run.read()["config"]["dataset"]))
    by_id = {record.id: record for records in splits.values() for record in records}
    records, file = [by_id[key] for key in read_json(run.split)["val"]], run.predictions("val")
    said, references = np.array(align(read_predictions(file), records, file)), [record.captions for record in records]
    scenes = np.array([record.scene or "" for record in records])
    scorer, rng = Scorer("CIDEr"), np.random.default_rng(0)

    def shuffled() -> list[str]:
        mixed = said.copy()
        for scene in np.unique(scenes):
            mixed[scenes == scene] = rng.permutation(said[scenes == scene])
        return mixed.tolist()

    by_chance = fmean(scorer(shuffled(), references)["CIDEr"] for _ in range(SHUFFLES))
    return scorer(said.tolist(), references)["CIDEr"] - by_chance


def outcome(run: RunFolder, splits: list[str]) -> dict[str, Any]:
    metrics, summary = read_json(run.metrics), read_json(run.summary)
    scores = {split: metrics[split] | summary["diversity"][split] for split in splits}
    if "val" in splits:
        scores["val"]["specific"] = specific(run)
    found: dict[str, Any] = {split: rounded(own) for split, own in scores.items()}
    if folds := run.folds():
        found["folds"] = [{split: rounded(read_json(fold.metrics)[split]) for split in splits} for fold in folds]
    return found | {"minutes": round(summary["minutes"], 1), "hardware": summary["hardware"]}


def rounded(scores: dict[str, float]) -> dict[str, float]:
    return {name: round(100 * value, 2) for name, value in scores.items()}


def tested(runs: list[RunFolder], split: str) -> dict[str, str]:
    """The row of ``compare`` for the second of two configs."""
    (title, rows), *other_tables = compare(runs, split)
    if other_tables or "splits differ" in title:
        sys.exit(f"{runs[-1].folder} has other splits than {runs[0].folder}. Give both the same dataset and --folds.")
    return rows[1]


def record(file: Path, folder: Path) -> None:
    result, runs = read_json(file), trained(file, folder)
    result["runs"] = [outcome(run, result["splits"]) for run in runs]
    if other := result.get("against"):
        both = [*trained(file.with_stem(other), folder), *runs]
        rows = {split: tested(both, split) for split in result["splits"]}
        result["p"] = {split: float(row["p vs first"]) for split, row in rows.items()}
        result["gain"] = {split: row["CIDEr vs first"] for split, row in rows.items()}
    file.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        record(Path(name), Path(sys.argv[1]))
