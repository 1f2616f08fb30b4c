"""``build_loader`` reads a task's batches for the Runner. For a GPU, other processes read them ahead."""

import math
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import DefaultSampler
from torch.utils.data import DataLoader, Dataset

from modcap.data.batches import Batches
from modcap.engine.runner.config import BATCH_SIZE
from modcap.engine.tasks.base import Task
from modcap.errors import ModcapError
from modcap.structures import Batch

_MOST_PROCESSES = 4
_LEAST_BATCHES = 8  # A process starts anew in each epoch, and must have this many batches to read.
_SHARED_MEMORY = Path("/dev/shm")
_SHARED_BYTES = 2**28  # For each process. Its batches pass through shared memory, and it dies if that is full.


def build_loader(
    task: Task,
    split: str,
    batch_size: int = BATCH_SIZE,
    num_workers: int | None = None,
    num_batch_per_epoch: int | None = None,
) -> DataLoader[Any]:
    """Build the loader of one split. The arguments after ``split`` are the keys of the config's section for it."""
    batches, device = task.batches(split), task.compute.device
    limit = num_batch_per_epoch * batch_size if num_batch_per_epoch else None
    sampler = _Sampler(batches, split == "train", task.config["randomness"]["seed"], limit)
    if num_workers is None:
        num_workers = default_processes(device, math.ceil(len(sampler) / batch_size))
    return _Loader(
        _ErrorsAsValues(batches) if num_workers else batches,
        batch_size,
        sampler=sampler,
        num_workers=num_workers,
        collate_fn=_as_is,
        pin_memory=device.type == "cuda",
    )


def default_processes(device: torch.device, batches: int) -> int:
    """Choose how many processes read an epoch of ``batches``. A CPU gets none, as its cores have the model to run."""
    if device.type != "cuda" or not _can_fork() or not _SHARED_MEMORY.is_dir():
        return 0
    trainers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine.
    spare_cores = len(os.sched_getaffinity(0)) // trainers - 1
    room = shutil.disk_usage(_SHARED_MEMORY).total // trainers // _SHARED_BYTES
    return max(0, min(_MOST_PROCESSES, spare_cores, room, batches // _LEAST_BATCHES))


def _can_fork() -> bool:
    """Tell whether loader processes would be forked. A spawned one would run the user's script again."""
    forks = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    return forks and not multiprocessing.current_process().daemon


class _Sampler(DefaultSampler):
    """Give each epoch a seeded order of the images, cut short after ``limit`` of them."""

    def __init__(self, batches: Batches, shuffle: bool, seed: int, limit: int | None) -> None:
        super().__init__(batches, shuffle=shuffle, seed=seed, round_up=shuffle)
        self.limit = min(limit or self.num_samples, self.num_samples)

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), self.limit)

    def __len__(self) -> int:
        return self.limit


class _ErrorsAsValues(Dataset[Batch]):
    """Hand a loader process's error over as it is. torch would put a traceback into its message."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.metainfo = batches, batches.metainfo

    def __len__(self) -> int:
        return len(self.batches)

    def __getitems__(self, indices: list[int]) -> Batch | ModcapError:
        try:
            return self.batches.__getitems__(indices)
        except ModcapError as error:
            return error


class _Loader(DataLoader[Any]):
    """Raise the errors that ``_ErrorsAsValues`` hands over."""

    def __iter__(self) -> Any:
        for batch in super().__iter__():
            if isinstance(batch, ModcapError):
                raise batch
            yield batch


def _as_is(batch: Any) -> Any:
    return batch
