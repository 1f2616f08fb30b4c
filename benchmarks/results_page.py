"""Fill the manual's tables of scores from the files that record.py writes.

python benchmarks/results_page.py

On any page, the lines from `<!-- results/NAME -->` to `<!-- end -->` hold one table, with a row for each file of that
folder.
"""

import re
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from modcap.metrics.published_scores import published_scores
from modcap.metrics.scorers import display_name
from modcap.utils.files import read_json

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").rglob("*.md"))
_SCORES = ("Bleu_4", "CIDEr")


def cells(result: dict[str, Any]) -> dict[str, str]:
    runs, splits = result["runs"], result["splits"]
    row = {"Model": result["label"]}
    for score in _SCORES:
        for split in splits:
            values = [run[split][score] for run in runs]
            spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
            row[f"{display_name(score)} {split}"] = f"{fmean(values):.1f}{spread}"
    row["CIDEr by fold"] = _range_of_folds(runs, splits[-1])
    for split in splits:
        row[f"CIDEr gain {split}, 95 %"] = result.get("gain", {}).get(split, "")
    row["p"] = " / ".join(f"{p:.2f}" if p >= 0.01 else "< 0.01" for p in result.get("p", {}).values())
    paper = published_scores(*result.get("published", (None, ""))).values()
    row["Published"] = " / ".join(f"{100 * scores[score]:.1f}" for scores in paper for score in _SCORES)
    for column, name in (("Distinct %", "distinct"), ("Specific", "specific")):
        row[column] = f"{fmean(run['val'][name] for run in runs):.0f}" if name in runs[0].get("val", ()) else ""
    return row


def relative_times(results: list[dict[str, Any]]) -> list[str]:
    """Each row's quickest seed, as a multiple of the first row's. Empty unless several rows ran on one machine."""
    machines = {run["hardware"] for result in results for run in result["runs"]}
    if len(results) < 2 or len(machines) > 1 or not all(result.get("timed", True) for result in results):
        return [""] * len(results)
    minutes = [min(run["minutes"] for run in result["runs"]) for result in results]
    return [f"{own / minutes[0]:.2f}" if minutes[0] else "" for own in minutes]


def _range_of_folds(runs: list[dict[str, Any]], split: str) -> str:
    """The lowest and the highest fold, each a mean over the seeds. Empty for a row with no folds."""
    by_fold = zip(*(run.get("folds", []) for run in runs), strict=True)
    means = [fmean(fold[split]["CIDEr"] for fold in seeds) for seeds in by_fold]
    return f"{min(means):.1f} to {max(means):.1f}" if means else ""


def table(folder: Path) -> str:
    results = [read_json(file) for file in sorted(folder.glob("*.json"))]
    rows = [cells(result) | {"Time": time} for result, time in zip(results, relative_times(results), strict=True)]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def filled(page: str) -> str:
    block = re.compile(r"(<!-- (results/\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}\n\n{table(ROOT / found[2])}\n\n{found[3]}", page)


if __name__ == "__main__":
    for file in PAGES:
        file.write_text(filled(file.read_text(encoding="utf-8")), encoding="utf-8")
