"""Finishing a run: the scores, and the files that its readers and ``compare`` need."""

import time
from typing import Any

import torch

from modcap.data.records import Splits
from modcap.data.splits import image_digest
from modcap.engine.fold_captions import write_captions
from modcap.engine.leaks import leak_notes
from modcap.engine.plan import Step
from modcap.engine.runs import RunFolder
from modcap.engine.scoring import Scored, score
from modcap.engine.tasks.captioner import CaptionerTask
from modcap.errors import ConfigError
from modcap.metrics.diversity import diversity
from modcap.metrics.published import published_scores
from modcap.models.folder import ModelFolder
from modcap.report.card import write_card
from modcap.report.page import write_report
from modcap.utils.console import log
from modcap.utils.devices import hardware
from modcap.utils.distributed import once
from modcap.utils.files import digest, read_json, write_json

_TRUSTWORTHY_SPLIT = 100


def finish(step: Step, run: RunFolder, device: torch.device, started: float, pooled: bool) -> None:
    """Score the held-out splits and, for a captioner, write what its readers and ``compare`` need."""
    config, results = step.config, dict[str, Scored]()
    shown = list(step.splits)[-1]  # The report has this split's attention.
    for split in (split for split in step.splits if split != "train"):
        log(f"Scoring the {split} split")
        if not pooled:
            warn_if_small(split, len(step.splits[split]))
        results[split] = score(run, config, step.splits, split, device, run.predictions(split), split == shown)
    if pooled:
        once(lambda: write_captions(run.captions, results[shown].captions))
    effort = {"minutes": (time.monotonic() - started) / 60, "hardware": hardware(device)}
    once(lambda: _write_results(step, run, results, effort))


def warn_if_small(split: str, images: int) -> None:
    if images < _TRUSTWORTHY_SPLIT:
        log(f"warning: the {split} split has only {images} images, so its scores are rough. The report has intervals.")


def write_references(run: RunFolder, splits: Splits) -> None:
    write_json(run.references, _in_karpathy_form(splits))


def _in_karpathy_form(splits: Splits) -> dict[str, Any]:
    images = [
        {"imgid": r.id, "filename": r.image.name, "split": split, "sentences": [{"raw": text} for text in r.captions]}
        for split, records in splits.items()
        for r in records
    ]
    return {"images": images}


def held_out_digest(splits: Splits) -> str:
    """Hash all that a run's scores depend on, apart from its model. The rows' order does not count."""
    held_out = (record for split, records in splits.items() if split != "train" for record in records)
    return digest(sorted(digest([r.split, image_digest(r), r.captions, r.scene, r.boxes]) for r in held_out))


def check_scores_hold(run: RunFolder, splits: Splits) -> None:
    """Refuse a finished run whose scores are of other images or references than ``splits`` has."""
    if not run.metrics.exists():
        return
    if scored_on := run.read().get("scored_on"):
        holds = scored_on == held_out_digest(splits)
    else:  # A run of format 1 has only its references to go by.
        now = _in_karpathy_form({split: records for split, records in splits.items() if split != "train"})
        holds = not run.references.exists() or read_json(run.references) == now
    if not holds:
        raise ConfigError(
            f"{run.folder} is finished, and its test images or their references have changed since it was scored. "
            f"Score its model again with `modcap test {run.folder}`, or train it again with --overwrite."
        )


def _write_results(step: Step, run: RunFolder, results: dict[str, Scored], effort: dict[str, Any]) -> None:
    config = step.config
    scores = {split: result.scores for split, result in results.items()}
    notes = leak_notes([(step.splits, run.model)])
    run.note(scored_on=held_out_digest(step.splits), score_notes=notes)
    if issubclass(step.task, CaptionerTask):
        if not any(caption.text for caption in results["val"].captions):
            raise ConfigError(
                f"every caption of {run.model} is empty: it has diverged. Lower optim_wrapper.optimizer.lr."
            )
        training = [caption for record in step.splits["train"] for caption in record.captions]
        variety = {split: diversity([c.text for c in result.captions], training) for split, result in results.items()}
        summary = {"recipe": step.keys.recipe, "parameters": results["val"].parameters, "diversity": variety}
        write_json(run.summary, summary | effort)
        write_references(run, {split: step.splits[split] for split in results})
        table = scores | published_scores(config["published"], config["dataset"]["type"])
        last = list(results)[-1]
        shown = last, step.splits[last], results[last].captions, variety[last]
        folder = ModelFolder(run.model)
        write_card(folder, step.name, config, step.splits, scores, notes)
        # An ensemble shows images as its members do.
        config = config | {"rendering": folder.config["rendering"]}
        write_report(run.report, step.name, config, read_json(run.history), table, notes, *shown)
    write_json(run.metrics, scores)
