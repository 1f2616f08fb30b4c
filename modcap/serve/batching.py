"""Captioning the uploads that arrive together as one batch."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import count
from typing import IO, NamedTuple

from modcap import Captioner, ModcapError
from modcap.data.images import Picture
from modcap.inference.types import Caption, Item, Key, Options

Results = list[Caption | ModcapError]

_PATIENCE = 0.05  # Of the last batch's time.


class _Request(NamedTuple):
    files: Sequence[IO[bytes]]
    in_detail: bool
    results: Future[Results]


class Batcher:
    """A thread that captions whatever is waiting, first come first served.

    Attributes:
        idle: Set while no upload waits or is being captioned. Background work waits for it.
    """

    def __init__(self, captioner: Captioner, batch_size: int) -> None:
        self._captioner, self._batch_size = captioner, batch_size
        captioner.results([], Options(batch_size=batch_size))  # It checks the size.
        self._waiting: deque[_Request] = deque()
        self._changed, self._closed, self.idle = threading.Condition(), False, threading.Event()
        self.idle.set()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, files: Sequence[IO[bytes]], in_detail: bool = False) -> Future[Results]:
        """A result for each file. ``in_detail`` adds alternatives and attention."""
        request = _Request(files, in_detail, Future())
        with self._changed:
            self._waiting.append(request)
            self.idle.clear()
            self._changed.notify()
        return request.results

    def close(self) -> None:
        """Finish what is waiting, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._next_batch():
            start = time.monotonic()
            outcomes = self._caption([request for request in batch if request.results.set_running_or_notify_cancel()])
            with self._changed:
                clients = len(batch) + len(self._waiting)
                for request, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        request.results.set_exception(outcome)
                    else:
                        request.results.set_result(outcome)
                self._await_return(clients, _PATIENCE * (time.monotonic() - start))

    def _await_return(self, clients: int, seconds: float) -> None:
        """Clients that were just answered tend to ask again at once. Without a short wait, batches would be halves."""
        self._changed.wait_for(lambda: len(self._waiting) >= min(clients, self._batch_size) or self._closed, seconds)
        if not self._waiting:
            self.idle.set()

    def _next_batch(self) -> list[_Request]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch: list[_Request] = []
            while self._waiting and (not batch or self._fits(batch, self._waiting[0])):
                batch.append(self._waiting.popleft())
            return batch

    def _fits(self, batch: list[_Request], request: _Request) -> bool:
        images = sum(len(own.files) for own in [*batch, request])
        return images <= self._batch_size and request.in_detail == batch[0].in_detail

    def _caption(self, batch: list[_Request]) -> list[tuple[_Request, Results | Exception]]:
        """If a whole batch fails, each request is tried alone, so that one cannot fail the others."""
        if not batch:
            return []
        in_detail = batch[0].in_detail
        options = Options(batch_size=self._batch_size, attention=in_detail, alternatives=in_detail)
        numbers = count()
        keyed = [(request, {Key(next(numbers)): file for file in request.files}) for request in batch]
        items = (self._item(key, file) for _, files in keyed for key, file in files.items())
        try:
            outcomes = {each.key: each.outcome for part in self._captioner.results(items, options) for each in part}
        except Exception as error:
            if len(batch) == 1:
                return [(batch[0], error)]
            return [outcome for request in batch for outcome in self._caption([request])]
        return [(request, [outcomes[key] for key in files]) for request, files in keyed]

    def _item(self, key: Key, file: IO[bytes]) -> Item:
        file.seek(0)
        return Item(key, Picture(file.read(), self._captioner.rendering))
