"""Running a caption job, in one process or in all that ``torchrun`` starts."""

import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine import dist

from modcap.inference.captioner import Captioner
from modcap.inference.inputs import absolute
from modcap.inference.job import Job
from modcap.inference.journal import Piece
from modcap.inference.lanes import LANES
from modcap.inference.recorder import Recorder
from modcap.inference.shares import Results, Share
from modcap.utils.console import ProgressBar
from modcap.utils.devices import pick_device
from modcap.utils.distributed import all_shares, launched, once
from modcap.utils.files import content_digest, digest


def run_job(job: Job) -> None:
    """The first process finds the files and does all the writing, so machines need share only the images' paths."""
    with launched(pick_device(job.device)) as device, closing(Recorder(job)) as recorder:
        files = once(recorder.find_files)
        captioner = Captioner.load(job.model, device=str(device), **job.loading)
        weights = sum(weight.numel() for weight in captioner.model.parameters())
        batch_size = job.batch_size_for(weights)
        has_threads = device.type == "cpu" and torch.get_num_threads() >= LANES
        captioner._in_lanes = has_threads and job.suits_lanes(weights, len(files))
        share = Share(captioner, job, files, batch_size)
        done: set[Piece] = set()
        if job.is_recorded:
            done = once(lambda: recorder.begin(_settings(job, captioner, batch_size)))
        recorder.start_clock()
        try:
            # On one terminal, the bar would be drawn over the captions.
            with ProgressBar(hidden=not job.is_recorded and sys.stdout.isatty()) as bar:
                task = bar.add_task("Captioning", total=None if job.tile else len(files), completed=len(done))
                for results in _gathered(share, done):
                    recorder.add(results)
                    bar.advance(task, len(results.captions) + len(results.failures))
        except BaseException:
            recorder.write_so_far()
            raise
        if dist.is_main_process():
            recorder.finish()


def _gathered(share: Share, done: set[Piece]) -> Iterator[Results]:
    """Every process's batches, given to the first process alone."""
    batches = share.batches(done)
    while turn := all_shares(list(islice(batches, 1))):
        if dist.is_main_process():
            yield from turn
    if len(set(all_shares([share.pieces]))) > 1 and dist.is_main_process():
        yield Results(failures=["The processes saw different files. See that each can read them, and add --resume."])


def _settings(job: Job, captioner: Captioner, batch_size: int) -> dict[str, Any]:
    """All that decides a caption's row, which a resumed job must keep. Each is named as its flag is."""
    settings = {
        "model": model_digest(captioner),
        "tile": job.tile,
        "overlap": job.overlap or None,
        "confidence": job.confidence or None,
        "show_attention": job.figures and absolute(job.figures),
        "figure_format": None if job.figure_format == "png" else job.figure_format,
        "seed": job.seed,
        "batch_size": None if job.seed is None else batch_size,
    }
    return {name: value for name, value in (settings | job.loading | job.decoding).items() if value is not None}


def model_digest(captioner: Captioner) -> str | None:
    """Of what a model is made of, wherever it lies. A README or an output beside that does not count."""
    if not isinstance(folder := captioner.source, Path):
        return folder
    parts = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    own = {"config.json", "vocabulary.json"}
    return digest([content_digest(p) for p in parts if p.is_dir() or p.suffix == ".safetensors" or p.name in own])
