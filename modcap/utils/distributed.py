"""Coordinates the several processes that ``torchrun`` starts.

With one process, each function does the plain thing, and imports no torch.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from modcap.errors import ModcapError

if TYPE_CHECKING:
    from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# The others wait while the first process downloads or scores. torchrun ends them all if one fails.
_PATIENCE = timedelta(days=1)
_IS_ALONE = ContextVar("inside a function that only rank zero runs", default=False)


def join_processes(device: str | None) -> str | None:
    """Join torchrun's process group, if there is one, and give this process's own device."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return device
    import torch

    from modcap.utils.devices import pick_device

    is_gpu = pick_device(device).type == "cuda"
    if is_gpu:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    # The group lasts as long as the process: a second one would dial the first one's address.
    if not torch.distributed.is_initialized():
        # MMEngine's launcher would ask for a GPU.
        torch.distributed.init_process_group("nccl" if is_gpu else "gloo", timeout=_PATIENCE)
        atexit.register(torch.distributed.destroy_process_group)
    return device


def _group() -> Any:
    """Give ``torch.distributed`` if this process is one of several, and else ``None``."""
    group = getattr(sys.modules.get("torch"), "distributed", None)
    return group if group and group.is_available() and group.is_initialized() else None


def rank() -> int:
    return group.get_rank() if (group := _group()) else 0


def world_size() -> int:
    return group.get_world_size() if (group := _group()) else 1


def barrier() -> None:
    """Wait until every process has come here."""
    if group := _group():
        group.barrier()


def on_rank_zero(function: Callable[P, T]) -> Callable[P, T]:
    """Make the first process alone run ``function``. The others wait for it, and get its result or its error."""

    @wraps(function)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        if not (group := _group()) or _IS_ALONE.get():
            return function(*arguments, **options)
        outcome: list[Any] = [None]
        if rank() == 0:
            token = _IS_ALONE.set(True)
            try:
                outcome[0] = function(*arguments, **options)
            except ModcapError as error:
                outcome[0] = error
            finally:
                _IS_ALONE.reset(token)
        group.broadcast_object_list(outcome)
        if isinstance(outcome[0], ModcapError):
            raise outcome[0]
        return outcome[0]

    return shared


@contextmanager
def held_by_rank_zero(lock: AbstractContextManager[None]) -> Iterator[None]:
    """Let the first process hold ``lock`` for as long as any process is inside."""
    with lock if rank() == 0 else nullcontext():
        barrier()
        yield
        barrier()
    barrier()


def shard(items: Sequence[T]) -> Sequence[T]:
    """Give this process's items, when they are dealt out in turn."""
    return items[rank() :: world_size()]


def gather(own: T) -> list[T]:
    """Give each process's value, in the order of their ranks."""
    values = [own] * world_size()
    if group := _group():
        group.all_gather_object(values, own)
    return values


def gather_shards(own: Sequence[T]) -> list[T]:
    """Undo ``shard``: give every process's items, in the order that they were dealt."""
    missing = object()
    turns = zip_longest(*gather(list(own)), fillvalue=missing)
    return [item for turn in turns for item in turn if item is not missing]  # type: ignore[misc]


def copy_from_rank_zero(tensor: "Tensor") -> None:
    """Give ``tensor`` the values that it has in the first process."""
    if _group():
        from mmengine import dist

        dist.broadcast(tensor)


def batch_mean(values: "Tensor", weights: "Tensor | None" = None) -> "Tensor":
    """Take the weighted mean of ``values``, scaled so that the processes' mean gradient is that of one large batch."""
    weights = values.new_ones(values.shape) if weights is None else weights
    total = weights.sum()
    if group := _group():
        group.all_reduce(total)
        total /= world_size()
    return (values * weights).sum() / total
