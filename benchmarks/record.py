"""Train the recipes that result files describe, and write their scores into those files.

python benchmarks/record.py RUNS_DIR results/ablations/*.json

A file gives a `label`, the arguments of `modcap train`, the `seeds` and the `splits` to report. Finished runs are kept.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from modcap.engine.comparison import compare
from modcap.engine.runs import Run
from modcap.files import read_json


def runs_of(file: Path, folder: Path) -> dict[int, Run]:
    return {seed: Run(folder / file.parent.name / f"{file.stem}-seed{seed}") for seed in read_json(file)["seeds"]}


def outcome(run: Run, splits: list[str]) -> dict[str, Any]:
    metrics, summary = read_json(run.metrics), read_json(run.summary)
    scores = {split: metrics[split] | summary["diversity"][split] for split in splits}
    rounded = {split: {name: round(100 * value, 2) for name, value in own.items()} for split, own in scores.items()}
    return rounded | {"minutes": round(summary["minutes"], 1), "hardware": summary["hardware"]}


def record(file: Path, folder: Path) -> None:
    result, runs = read_json(file), runs_of(file, folder)
    for seed, run in runs.items():
        arguments = [*result["train"].split(), "--seed", str(seed), "--work-dir", str(run.folder), "--resume"]
        # Its table of scores is hidden, as it has the test split's even while a recipe is being chosen.
        subprocess.run([sys.executable, "-m", "modcap", "train", *arguments], check=True, stdout=subprocess.DEVNULL)
    result["runs"] = [outcome(run, result["splits"]) for run in runs.values()]
    if other := result.get("against"):
        both = [*runs_of(file.with_stem(other), folder).values(), *runs.values()]
        result["p"] = {split: float(compare(both, split)[0].rows[1]["p vs first"]) for split in result["splits"]}
    file.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        record(Path(name), Path(sys.argv[1]))
