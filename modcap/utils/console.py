"""Logs and progress bars. Both go to standard error, which leaves standard output to results."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from operator import length_hint
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

T = TypeVar("T")
S = TypeVar("S", bound=Sized)

_SECONDS_BETWEEN_LINES = 30
FIRST_PROCESS = os.environ.get("RANK", "0") == "0"  # Of those that torchrun starts, only one speaks.

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # The last stand for bytes that are not UTF-8.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not FIRST_PROCESS)


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters of ``text``, which a terminal would obey, except for those to ``keep``."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def log(message: str) -> None:
    _console.print(printable(message, keep="\n\t"))


class ProgressBar(Progress):
    """A bar with the time left. Where standard error is no terminal, it gives a line now and then instead."""

    def __init__(self, hidden: bool = False) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            "left",
            console=_console,
            transient=True,
            redirect_stdout=False,
            disable=hidden or not _console.is_terminal,
        )
        self._last_line = self.get_time()
        self._completed_at_start: dict[TaskID, float] = {}

    def add_task(self, description: str, *arguments: Any, **options: Any) -> TaskID:
        task_id = super().add_task(description, *arguments, **options)
        self._completed_at_start[task_id] = self._tasks[task_id].completed
        self._last_line = self.get_time()
        return task_id

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        self._log_progress(task_id)

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        self._log_progress(task_id)

    def _log_progress(self, task_id: TaskID) -> None:
        if _console.is_terminal or self.get_time() - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line, task = self.get_time(), self._tasks[task_id]
        done = task.completed - self._completed_at_start[task_id]
        if not (done and task.elapsed):
            return
        speed = rate(done, task.elapsed)
        if task.total is None:
            log(f"{task.description}: {task.completed:,.0f}, at {speed}")
        else:
            left = timedelta(seconds=round(max(0, task.total - task.completed) * task.elapsed / done))
            log(f"{task.description}: {task.completed:,.0f} of {task.total:,.0f}, at {speed}, {left} left")


def rate(count: float, seconds: float) -> str:
    """Write a speed as ``12.5 a second``, or as ``3.0 a minute`` if it is below one a second."""
    per_second = count / max(seconds, 1e-9)
    return f"{per_second:,.1f} a second" if per_second >= 1 else f"{60 * per_second:.1f} a minute"


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Give ``items`` in turn, and show how many have been dealt with."""
    with ProgressBar() as bar:
        task = bar.add_task(description, total=total or length_hint(items) or None)
        for item in items:
            yield item
            bar.advance(task)


def track_batches(batches: Sequence[S], description: str) -> Iterator[S]:
    """Give ``batches`` in turn, and count the items in them."""
    with ProgressBar() as bar:
        task = bar.add_task(description, total=sum(map(len, batches)))
        for batch in batches:
            yield batch
            bar.advance(task, len(batch))
