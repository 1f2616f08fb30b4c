"""A leak is a held-out image that a model was trained on. modcap's own splits avoid leaks, and others are counted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

from modcap.config.stages import Stage
from modcap.data.records import Record, Splits
from modcap.data.splits import divided_groups, image_digest, is_among, keep_in_training
from modcap.engine.tasks.base import Task
from modcap.errors import DataError, summarize
from modcap.metrics.intervals import has_too_few_groups
from modcap.models.folder import ModelFolder, TrainingImages
from modcap.registry import map_paths
from modcap.utils.console import log
from modcap.utils.overwriting import is_model_folder


def inherited_images(config: Mapping[str, Any], task: type[Task]) -> TrainingImages:
    """Gather the training images of every model folder that a config names, as in ``init_from``."""
    paths: list[Any] = []
    map_paths(paths.append, {key: value for key, value in config.items() if key != "dataset"}, task)
    folders = [Path(path).expanduser() for path in paths if isinstance(path, str)]
    models = [ModelFolder(path) for path in folders if is_model_folder(path) or is_model_folder(path / "model")]
    records = [model.training_images() or TrainingImages(is_complete=False) for model in models]
    return reduce(TrainingImages.joined, records, TrainingImages())


def trained_on_earlier(final: Stage) -> frozenset[str]:
    """Give the digests of the images that a run's starting models were trained on."""
    return frozenset().union(*(inherited_images(stage.config, stage.task).digests for stage in final.in_order()))


def digests_of(records: Iterable[Record]) -> frozenset[str]:
    return frozenset(filter(None, map(image_digest, records)))


def without_leaks(final: Stage) -> Stage:
    """Hold out no image that a starting model has learned, where modcap made the split.

    Raises:
        DataError: The dataset's own splits divide a group.
    """
    if divided := divided_groups(chain(*final.splits.values())):
        raise DataError(
            f"the file's own splits divide groups that --group-by is to keep whole: {summarize(divided, 5, '; ')}. "
            "Mend its splits, delete their column so that modcap makes them, or pass --folds."
        )
    if not (trained_on := trained_on_earlier(final)):
        return final

    def redivided(stage: Stage) -> Stage:
        return replace(stage, splits=keep_in_training(stage.splits, stage.config["dataset"].get("seed", 0), trained_on))

    kept = final.changed(redivided)
    if moved := {record.id for record in kept.splits["train"]} - {record.id for record in final.splits["train"]}:
        log(f"{len(moved)} images stay in the training split, as the starting model was trained on them or their like.")
    return kept


def leak_notes(scored: Iterable[tuple[Splits, Path]]) -> list[str]:
    """Write what must be said beside the scores of these splits, each with the folder of its model."""
    images, copies, learned = Counter[str](), Counter[str](), Counter[str]()
    is_complete, groups = True, defaultdict[str, list[str | None]](list)
    for splits, model in scored:
        own = digests_of(splits["train"])
        trained_on = ModelFolder(model).training_images() or TrainingImages(own)
        is_complete &= trained_on.is_complete
        for split in (split for split in splits if split != "train"):
            seen = [image_digest(record) for record in splits[split] if is_among(record, trained_on.digests)]
            images[split] += len(splits[split])
            groups[split] += [record.group for record in splits[split]]
            copies[split] += sum(image in own for image in seen)
            learned[split] += sum(image not in own for image in seen)

    def shares(counts: Counter[str]) -> str:
        return " and ".join(f"{count} of the {images[split]} {split} images" for split, count in (+counts).items())

    notes = []
    if copies.total():
        notes.append(f"The training split has copies of {shares(copies)}, which flatters the scores.")
    if learned.total():
        notes.append(f"The starting model was trained on {shares(learned)}, which flatters the scores.")
    if not is_complete:
        notes.append(
            "It is unknown whether the starting model was trained on these images: it has no record of its own."
        )
    if few := [f"{len(set(own))} in {split}" for split, own in groups.items() if has_too_few_groups(own)]:
        notes.append(
            f"There are too few groups ({', '.join(few)}) to tell how the scores vary between groups, so intervals "
            "hold only for more images of the same ones. --folds tests every group."
        )
    return notes
