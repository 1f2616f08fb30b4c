"""``--folds`` and ``--refit``: a run for each fold, their pooled scores, and a model of all the images."""

import time
from collections.abc import Mapping
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from modcap.data.records import Splits
from modcap.data.splits import as_split, make_folds, related_images
from modcap.engine.leaks import trained_on_earlier
from modcap.engine.pooling import pool
from modcap.engine.refit import fix_epochs, note_kept_epochs
from modcap.engine.runs import RunFolder
from modcap.engine.single_run import SingleRun
from modcap.engine.stages import Stage
from modcap.engine.tasks.captioner import CaptionerTask
from modcap.engine.training import complete, make_model
from modcap.errors import ConfigError, DataError
from modcap.models.folder import ModelFolder
from modcap.report.card import write_card
from modcap.utils.console import log
from modcap.utils.distributed import once
from modcap.utils.files import content_digest, digest, move_into, read_json, write_json


class CrossValidation:
    """A stage and all its prerequisites, trained once for each fold. It has the methods of a ``SingleRun``.

    Args:
        count: The number of folds. With ``None``, the dataset's own splits are the only fold.
        refit: Whether a last model is trained on all the images.
        began_in_format_1: Whether to make the folds as that format did, which ignored copies where there were groups.
    """

    def __init__(
        self,
        stage: Stage,
        data: Mapping[Stage, Splits],
        options: Mapping[str, Any],
        count: int | None,
        refit: bool,
        began_in_format_1: bool = False,
    ) -> None:
        if not issubclass(stage.task, CaptionerTask):
            raise ConfigError(f"--folds and --refit are for captioners, and {stage.name} trains none.")
        self.stage, self.data, self.options, self.refit = stage, data, options, refit
        self.records = list(chain(*data[stage].values()))
        divisions = [data[stage]]
        if count:
            stage.config["published"] = None  # Those scores are of the dataset's own test split.
            ignores_copies = began_in_format_1 and any(record.group for record in self.records)
            groups = related_images(self.records, by_content=not ignores_copies)
            divisions = make_folds(groups, count, stage.config["dataset"].get("seed", 0), trained_on_earlier(stage))
            if untested := len(self.records) - sum(len(splits["test"]) for splits in divisions):
                log(f"No fold tests {untested} of the images, as the starting model was trained on them or their like.")
        self.folds = [SingleRun.planned(*self._divided(splits), options) for splits in divisions]
        self.key = digest([fold.step.keys.run for fold in self.folds])

    @property
    def config(self) -> dict[str, Any]:
        """The first fold's. Another's differs in its prerequisites' folders, and in a fitted stretch."""
        return self.folds[0].config

    def model(self, run: RunFolder) -> Path:
        return run.model if self.refit or run.has_model() else run.fold(1).model

    def resumed(self, run: RunFolder) -> Self | None:
        return self if run.read()["key"] == self.key else None

    def outline(self, run: RunFolder | None) -> list[tuple[str, str]]:
        stages = []
        for number, fold in enumerate(self.folds, 1):
            own = _going_on(fold, run.fold(number)).outline(run.fold(number)) if run else fold.outline(None)
            stages += [(f"{name}, fold {number}", action) for name, action in own]
        if self.refit:
            stages += [(f"{name}, on all images", action) for name, action in self._refit_outline(run)]
        return stages

    def complete(self, run: RunFolder, device: torch.device, started: float) -> None:
        """Do all that ``run`` still lacks. A finished one may lack its refit."""
        cache_key = digest([fold.step.keys.cache for fold in self.folds])
        once(lambda: run.begin(self.stage.name, self.key, cache_key, self.config, len(self.folds)))
        if finished := once(run.metrics.exists):
            scores = read_json(run.metrics)
        else:
            for number, fold in enumerate(self.folds, 1):
                sizes = ", ".join(f"{len(records)} {split}" for split, records in fold.step.splits.items())
                log(f"Fold {number} of {len(self.folds)}: {sizes} images")
                _complete_fold(fold, run.fold(number), device, started, pooled=len(self.folds) > 1)
                started = time.monotonic()
            scores = once(lambda: pool(run, [fold.step for fold in self.folds]))
        if self.refit and not once(run.has_model):
            self._refit(run, scores, device)
        if not finished:
            once(lambda: write_json(run.metrics, scores))

    def _divided(self, splits: Splits) -> tuple[Stage, dict[Stage, Splits]]:
        """A copy of the stage and its prerequisites, with data for each from which the test images are absent."""
        stage, data = deepcopy(self.stage), {}
        originals = (*self.stage.prerequisites(), self.stage)
        for original, copy in zip(originals, (*stage.prerequisites(), stage), strict=True):
            same = original.config["dataset"] == self.stage.config["dataset"]
            data[copy] = splits if same else _without_test_images(self.data[original], splits, original.name)
        return stage, data

    def _planned_refit(self, run: RunFolder) -> SingleRun:
        # Tasks need a validation split. These images are trained on too, and decide nothing.
        splits = {"train": as_split("train", self.records), "val": self.folds[0].step.splits["val"]}
        stage, data = self._divided(splits)
        fix_epochs(stage, run.folds())
        return _going_on(SingleRun.planned(stage, data, self.options), run.refit)

    def _refit_outline(self, run: RunFolder | None) -> list[tuple[str, str]]:
        if run and run.has_model():
            return [(self.stage.name, "reuse")]
        if run and run.has_work() and all(fold.kept_epochs.exists() for fold in run.folds()):
            return self._planned_refit(run).outline(run.refit)
        # What these stages train depends on the epochs that the folds have yet to choose.
        first = self.folds[0].stage
        return [(stage.name, "train") for stage in (*first.prerequisites(), first)]

    def _refit(self, run: RunFolder, scores: Mapping[str, Mapping[str, float]], device: torch.device) -> None:
        log(f"Refitting on all {len(self.records)} images. Its validation scores are of images that it trains on.")
        step = self._planned_refit(run).step
        make_model(step, run.refit, device)
        how = f"{len(self.folds)}-fold cross-validation" if len(self.folds) > 1 else "a run on the training split alone"
        note = f"This model was trained on every image, so these are not its own scores. They are those of {how}."

        def publish() -> None:
            notes = [note, *run.score_notes()]
            write_card(ModelFolder(run.refit.model), step.name, step.config, {"train": self.records}, scores, notes)
            move_into(run.refit.model, run.model)

        once(publish)


def _complete_fold(fold: SingleRun, run: RunFolder, device: torch.device, started: float, pooled: bool) -> None:
    step = _going_on(fold, run).step
    complete(step, run, device, started, pooled)
    once(lambda: note_kept_epochs(step, run))


def _going_on(part: SingleRun, run: RunFolder) -> SingleRun:
    """``part``, with the prerequisites that its work in ``run`` began with."""
    if not once(run.has_work):
        return part
    if resumed := part.resumed(run):
        return resumed
    raise ConfigError(f"{run.folder} was trained with another config or data. Delete that folder, and resume.")


def _without_test_images(own: Splits, fold: Splits, name: str) -> Splits:
    """A prerequisite's ``own`` splits of another dataset, less each file that has the bytes of a test image."""
    tested = {content_digest(record.image) for record in fold.get("test", [])}
    kept = {split: [r for r in own[split] if content_digest(r.image) not in tested] for split in ("train", "val")}
    for split, records in kept.items():
        if not records:
            raise DataError(f"every {split} image of {name} is a test image of one fold. Give it the run's dataset.")
    return own | kept
