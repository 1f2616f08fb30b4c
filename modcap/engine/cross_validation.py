"""``--folds`` and ``--refit``: a run for each fold, and a last model that is trained on all the images.

Every prerequisite is trained again for each fold. A stage's key covers its data, so no task knows of folds.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from statistics import median_high

import torch

from modcap.config.stages import Stage
from modcap.data.records import Splits
from modcap.data.splits import as_split, file_digest, image_digest, make_folds, related_images
from modcap.engine.leaks import digests_of, trained_on_earlier
from modcap.engine.plan import fitted_to_data, keyed
from modcap.engine.results import pool
from modcap.engine.resume import resumed
from modcap.engine.run_folder import RunFolder
from modcap.engine.run_stage import Outline, complete, make_model, outline
from modcap.engine.runner.config import STOP_AT
from modcap.engine.tasks.caption import CaptionerTask
from modcap.errors import ConfigError, DataError
from modcap.models.folder import ModelFolder
from modcap.report.card import write_card
from modcap.utils.console import log
from modcap.utils.distributed import on_rank_zero
from modcap.utils.files import move_into, read_json, write_json

Scores = Mapping[str, Mapping[str, float]]


def check_is_captioner(stage: Stage) -> None:
    if not issubclass(stage.task, CaptionerTask):
        raise ConfigError(f"--folds and --refit are for captioners, and {stage.name} trains none.")


def divide(stage: Stage, count: int, as_format_1: bool = False) -> list[Stage]:
    """Copy a stage for each of ``count`` folds."""
    records = list(chain(*stage.splits.values()))
    if as_format_1:  # It knew copies only by their bytes, and ignored them where there were groups.
        groups = related_images(records, None if any(record.group for record in records) else file_digest)
    else:
        groups = related_images(records)
    divisions = make_folds(groups, count, stage.config["dataset"].get("seed", 0), trained_on_earlier(stage))
    if untested := len(records) - sum(len(splits["test"]) for splits in divisions):
        log(f"No fold tests {untested} of the images, as the starting model was trained on them or their like.")
    return [with_division(stage, splits) for splits in divisions]


def with_division(final: Stage, splits: Splits) -> Stage:
    """Give a stage these splits. A prerequisite on another dataset loses each file that is one of their test images."""
    tested = digests_of(splits.get("test", []))

    def divided(stage: Stage) -> Stage:
        if stage.config["dataset"] == final.config["dataset"]:
            return replace(stage, splits=splits)
        kept = dict(stage.splits)
        for split in ("train", "val"):
            kept[split] = [record for record in kept[split] if image_digest(record) not in tested]
            if not kept[split]:
                raise DataError(
                    f"every {split} image of {stage.name} is a test image of one fold. Give it the run's dataset."
                )
        return replace(stage, splits=kept)

    return final.changed(divided)


def outline_folds(stage: Stage, folds: Sequence[Stage], run: RunFolder | None, refit: bool) -> Outline:
    """Say what is done for each fold, and for the refit. ``run`` has the work so far, if any counts."""
    stages = []
    for number, fold in enumerate(folds, 1):
        stages += [(f"{name}, fold {number}", action) for name, action in outline(fold, run and run.fold(number))]
    if not refit:
        return stages
    if run and run.has_model():
        last = [(stage.name, "reuse")]
    elif run and run.has_work() and all(fold.kept_epochs.exists() for fold in run.folds()):
        last = outline(_refit_stage(stage, folds, run), run.refit)
    else:  # What these stages train depends on the epochs that the folds have yet to choose.
        last = [(each.name, "train") for each in folds[0].in_order()]
    return stages + [(f"{name}, on all images", action) for name, action in last]


def complete_folds(
    stage: Stage, folds: Sequence[Stage], run: RunFolder, refit: bool, device: torch.device, started: float
) -> None:
    """Do all that ``run`` still lacks. A finished one may lack its refit."""
    if was_finished := run.is_finished():
        scores = read_json(run.metrics)
    else:
        for number, (fold, folder) in enumerate(zip(folds, run.folds(), strict=True), 1):
            sizes = ", ".join(f"{len(records)} {split}" for split, records in fold.splits.items())
            log(f"Fold {number} of {len(folds)}: {sizes} images")
            folder.begin(fold)
            complete(fold, folder, device, started, pooled=len(folds) > 1)
            _note_kept_epochs(fold, folder)
            started = time.monotonic()
        scores = pool(run, folds)
    if refit and not run.has_model():
        last = _refit_stage(stage, folds, run)
        images = len(last.splits["train"])
        log(f"Refitting on all {images} images. Its validation scores are of images that it trains on.")
        run.refit.begin(last)
        make_model(last, run.refit, device)
        _publish_refit(last, run, scores)
    if not was_finished:
        run.mark_finished(scores)


def _refit_stage(stage: Stage, folds: Sequence[Stage], run: RunFolder) -> Stage:
    """Give the stage that trains on all the images, for as many epochs as the folds chose."""
    # Tasks need a validation split. These images are trained on too, and decide nothing.
    splits = {"train": as_split("train", chain(*stage.splits.values())), "val": folds[0].splits["val"]}
    stage = keyed(fitted_to_data(with_fixed_epochs(with_division(stage, splits), run.folds())))
    return resumed(stage, run.refit) if run.refit.has_work() else stage


def with_fixed_epochs(final: Stage, folds: Sequence[RunFolder]) -> Stage:
    """Make each stage stop at the median of the epochs that it kept in the folds, as a refit holds out no images.

    Those count as shares of the schedule, whose length may depend on the number of images.
    """
    labels, kept = _labels(final), [read_json(fold.kept_epochs) for fold in folds]

    def with_last_epoch(stage: Stage) -> Stage:
        if not stage.task.trains:
            return stage
        label = labels[stage]
        shares = [epochs[label]["epoch"] / epochs[label]["of"] for epochs in kept if label in epochs]
        return stage.with_keys(train_cfg=stage.config["train_cfg"] | {STOP_AT: median_high(shares or [1.0])})

    return final.changed(with_last_epoch)


@on_rank_zero
def _note_kept_epochs(final: Stage, fold: RunFolder) -> None:
    """Write each stage's kept epoch and its last into the fold's folder, which outlasts the cache."""
    if fold.kept_epochs.exists():
        return
    kept = {}
    for stage, label in _labels(final).items():
        file = (fold if stage is final else RunFolder(stage.folder)).history
        if file.exists() and (validations := read_json(file).get("val")):
            score = stage.config.get("best_by") or stage.task.best_by
            best = max(validations, key=lambda point: (point[score], point["epoch"]))
            kept[label] = {"epoch": best["epoch"], "of": validations[-1]["epoch"]}
    write_json(fold.kept_epochs, kept)


def _labels(final: Stage) -> dict[Stage, str]:
    """Name ``final`` and all that it needs. Stages of one name, such as an ensemble's seeds, are numbered."""
    seen, labels = Counter[str](), {}
    for stage in dict.fromkeys(_with_needs(final)):
        seen[stage.name] += 1
        labels[stage] = stage.name if seen[stage.name] == 1 else f"{stage.name} ({seen[stage.name]})"
    return labels


def _with_needs(stage: Stage) -> Iterator[Stage]:
    yield stage
    for need in stage.needs:
        yield from _with_needs(need)


@on_rank_zero
def _publish_refit(stage: Stage, run: RunFolder, scores: Scores) -> None:
    """Write the folds' scores into the refitted model's card, and make that model the run's."""
    count = len(run.folds())
    how = f"{count}-fold cross-validation" if count > 1 else "a run on the training split alone"
    note = f"This model was trained on every image, so these are not its own scores. They are those of {how}."
    trained_on = {"train": stage.splits["train"]}
    write_card(ModelFolder(run.refit.model), stage.name, stage.settings, trained_on, scores, [note, *run.score_notes()])
    move_into(run.refit.model, run.model)
