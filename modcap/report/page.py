"""Writes a run's report, which is one HTML file that needs nothing else."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import jinja2
import numpy as np

from modcap.data.images.rendering import Rendering
from modcap.data.records import Record, Splits
from modcap.inference.types import Caption
from modcap.metrics.intervals import ImageScores
from modcap.metrics.scorers import display_name
from modcap.report.figures import LINE_COLOURS, curve
from modcap.report.gallery import EXTREMES, data_url, gallery
from modcap.utils.files import atomic
from modcap.utils.nested import map_leaves


class Fold(NamedTuple):
    """One fold of a cross-validation, with its test ``scores`` and a relative ``link`` to its own report."""

    splits: Splits
    history: Mapping[str, list[dict[str, float]]]
    scores: Mapping[str, float]
    link: str


def write_report(
    path: Path,
    name: str,
    config: Mapping[str, Any],
    history: Mapping[str, list[dict[str, float]]],
    scores: Mapping[str, Mapping[str, float]],
    notes: Sequence[str],
    split: str,
    records: Sequence[Record],
    captions: Sequence[Caption],
    diversity: Mapping[str, float],
    folds: Sequence[Fold] = (),
) -> None:
    """Write a run's report. ``scores`` has the rows of its table.

    ``records`` are the images of ``split``, and ``captions`` are the model's for them. A cross-validated run has no
    ``history`` of its own, and shows those of its ``folds``.
    """
    by_image = ImageScores([caption.text for caption in captions], [record.captions for record in records])
    scenes = np.array([str(record.scene or "") for record in records])
    by_scene = [
        {"name": scene, "images": (scenes == scene).sum(), **by_image.of((scenes == scene).astype(int))}
        for scene in sorted(set(scenes) - {""})
    ]
    best_by = config.get("best_by") or "CIDEr"
    kept_epoch = _kept_epoch(history["val"], best_by) if history else None

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("modcap.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"score": lambda value: f"{100 * value:.1f}", "metric": display_name}
    page = environment.get_template("report.html.jinja").render(
        name=name,
        config=config,
        settings=json.dumps(map_leaves(_without_path, config), indent=2, ensure_ascii=False),
        notes=notes,
        split=split,
        images=len(records),
        scores=scores,
        intervals=by_image.intervals([record.group for record in records]),
        diversity=diversity,
        kept_epoch=kept_epoch,
        curves=[] if kept_epoch is None else list(_curves(history, kept_epoch, best_by)),
        folds=[_fold_row(fold, best_by) for fold in folds],
        fold_of={record.id: number for number, fold in enumerate(folds, 1) for record in fold.splits[split]},
        colours=LINE_COLOURS,
        scenes=sorted(by_scene, key=lambda scene: scene["CIDEr"]),
        cards=gallery(records, captions, by_image.cider, Rendering(**config["rendering"])),
        extremes=EXTREMES,
    )
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _without_path(value: Any) -> Any:
    """Hide a local path. A report is passed around, and a path may name its user, a client or a project."""
    if not isinstance(value, str):
        return value
    is_absolute = value.startswith(("/", "~/")) or PureWindowsPath(value).is_absolute()
    is_relative = not {"/", "\\", "."}.isdisjoint(value) and os.path.exists(value)  # noqa: PTH110 - Path.exists can raise.
    return "(a local path)" if is_absolute or is_relative else value


def _fold_row(fold: Fold, best_by: str) -> dict[str, Any]:
    row = {"sizes": [len(records) for records in fold.splits.values()], "scores": fold.scores, "link": fold.link}
    if not fold.history:
        return row | {"kept_epoch": None, "curve": None}
    kept_epoch = _kept_epoch(fold.history["val"], best_by)
    return row | {"kept_epoch": kept_epoch, "curve": next(_curves(fold.history, kept_epoch, best_by))}


def _kept_epoch(validations: list[dict[str, float]], best_by: str) -> float:
    """Give the epoch whose weights were scored, which is the last one with the greatest score."""
    return max(validations, key=lambda point: (point[best_by], point["epoch"]))["epoch"]


def _curves(history: Mapping[str, list[dict[str, float]]], kept_epoch: float, best_by: str) -> Iterator[dict[str, str]]:
    terms = [name for name in history["train"][0] if name != "epoch"]
    scores = list(dict.fromkeys([best_by, "CIDEr", "Bleu_4"]))
    losses = terms if len(terms) > 2 else ["loss"]
    for split, names in (("val", scores), ("train", losses)):
        points, held_out = history[split], split == "val"
        for name in names:
            values = [point[name] * (100 if held_out else 1) for point in points]
            svg = curve([point["epoch"] for point in points], values, split, kept_epoch)
            title = f"Validation {display_name(name)}" if held_out else f"Training {name.replace('_', ' ')}"
            yield {"title": title, "image": data_url(svg, "svg+xml")}
