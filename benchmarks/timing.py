"""Timing jobs that take turns, so that a machine whose speed drifts treats them alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

import torch

from modcap.models.cpu import Linear, PackedWeights

T = TypeVar("T")
Job = Callable[[], object]

_SIDE = 2048


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def seconds(jobs: Mapping[str, Job], rounds: int, device: torch.device) -> dict[str, float]:
    """Each job's median time, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: median(own[1:]) for name, own in times.items()}


def best_rate(device: torch.device) -> float:
    """The operations a second of a large fp32 matrix product, by torch's library or ours, whichever is the faster."""
    square, layer = torch.randn(_SIDE, _SIDE, device=device), Linear(_SIDE, _SIDE, device=device).requires_grad_(False)
    with PackedWeights(layer.parameters()).in_use():
        times = seconds({"torch": lambda: square @ square, "modcap": lambda: layer(square)}, 5, device)
    return 2 * _SIDE**3 / min(times.values())
