"""Receives uploaded images within stated limits, and captions those that arrive together as one batch."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import chain, count
from typing import IO, Any, NamedTuple

from fastapi import HTTPException, Request
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from modcap import Captioner, ModcapError
from modcap.data.images.formats import MAX_PIXELS, TOO_LARGE, open_image
from modcap.data.images.picture import SUFFIXES, Picture
from modcap.inference.types import Caption, Item, Key, Options

Results = list[Caption | ModcapError]

MAX_REQUESTS = 64  # In hand at once.
MAX_FILES = 64  # In one request.
_PATIENCE = 0.05  # How long the next batch waits to fill, as a share of the last batch's time.


class Upload(NamedTuple):
    """An image that was sent, with its file's name if it had one."""

    file: IO[bytes]
    name: str = ""


class _Request(NamedTuple):
    files: Sequence[Upload]
    options: Options
    results: Future[Results]


class Batcher:
    """A thread that captions whatever is waiting, first come first served.

    Attributes:
        idle: Set while no upload waits or is being captioned. Background work waits for it.
    """

    def __init__(self, captioner: Captioner, batch_size: int) -> None:
        self.captioner, self._batch_size = captioner, batch_size
        captioner.results([], Options(batch_size=batch_size))  # It checks the size and the captioner's own options.
        self._waiting: deque[_Request] = deque()
        self._changed, self._closed, self.idle = threading.Condition(), False, threading.Event()
        self.idle.set()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(
        self, files: Sequence[Upload], in_detail: bool = False, decoding: Mapping[str, Any] | None = None
    ) -> Future[Results]:
        """Queue files, and give a future with a result for each. ``in_detail`` adds alternatives and attention."""
        options = Options(decoding or {}, self._batch_size, attention=in_detail, alternatives=in_detail)
        request = _Request(files, options, Future())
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
        """Wait briefly for the clients just answered, who tend to ask again. Otherwise batches would be half full."""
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
        return images <= self._batch_size and request.options == batch[0].options

    def _caption(self, batch: list[_Request]) -> list[tuple[_Request, Results | Exception]]:
        """Caption requests together. If that fails, try each alone, so that one cannot fail the others."""
        if not batch:
            return []
        numbers = count()
        keyed = [(request, {Key(next(numbers)): file for file in request.files}) for request in batch]
        items = (self._item(key, file) for _, files in keyed for key, file in files.items())
        try:
            results = chain.from_iterable(self.captioner.results(items, batch[0].options))
            outcomes = {result.key: result.outcome for result in results}
        except Exception as error:
            if len(batch) == 1:
                return [(batch[0], error)]
            return [outcome for request in batch for outcome in self._caption([request])]
        return [(request, [outcomes[key] for key in files]) for request, files in keyed]

    def _item(self, key: Key, upload: Upload) -> Item:
        upload.file.seek(0)
        return Item(key, Picture(upload.file.read(), self.captioner.rendering), sent_as=upload.name)


class Failure(NamedTuple):
    """Says why an upload has no caption. ``status`` is the HTTP status if no image of its request has one."""

    reason: str
    status: int = 422


_TOO_MANY_PIXELS = Failure(f"it has over {MAX_PIXELS:,} pixels. Send a smaller copy.", 413)


class Uploads:
    """Turns requests into captions. It is used on the event loop alone."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._in_hand = batcher, 0
        self.takes_prompt = "prompt" in batcher.captioner.backend.decoding_options

    async def caption(self, request: Request, in_detail: bool = False) -> list[tuple[str, Caption | Failure]]:
        """Caption each file that is sent as ``image``, and give its name with its result."""
        with self.admitted():
            async with request.form() as form:
                parts = form.getlist("image")
                files = [Upload(part.file, part.filename or "") for part in parts if isinstance(part, UploadFile)]
                if not files or len(files) < len(parts):
                    cure = 'send each image as a multipart file named "image": curl -F image=@photo.jpg'
                    raise HTTPException(422, cure)
                if len(files) > MAX_FILES:
                    raise HTTPException(413, f"a request may have at most {MAX_FILES} images. Send them in several.")
                outcomes = await self.outcomes(files, in_detail)
        return [(file.name, outcome) for file, outcome in zip(files, outcomes, strict=True)]

    async def outcomes(
        self, files: Sequence[Upload], in_detail: bool = False, decoding: Mapping[str, Any] | None = None
    ) -> list[Caption | Failure]:
        """Caption the files of a request that has been admitted."""
        refusals = await run_in_threadpool(lambda: [_refusal(file.file) for file in files])
        wanted = [file for file, refusal in zip(files, refusals, strict=True) if not refusal]
        results = iter(await asyncio.wrap_future(self._batcher.submit(wanted, in_detail, decoding)) if wanted else [])
        return [refusal or _outcome(next(results)) for refusal in refusals]

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Hold a place in the queue, if it has room. Enter before reading a request, so overload takes no memory."""
        if self._in_hand >= MAX_REQUESTS:
            raise HTTPException(429, "the queue is full. Try again shortly.", {"Retry-After": "1"})
        self._in_hand += 1
        try:
            yield
        except ClientDisconnect as error:
            raise HTTPException(400, "the request did not arrive whole.") from error
        finally:
            self._in_hand -= 1


def _refusal(file: IO[bytes]) -> Failure | None:
    """Check a file's format and size by its header. What cannot be opened is left to the captioner to explain."""
    with suppress(Exception):
        try:
            with Image.open(file) as image:
                kind, pixels = image.format, image.width * image.height
        except Image.DecompressionBombError:
            return _TOO_MANY_PIXELS
        except Image.UnidentifiedImageError:  # It may be a raster, which rasterio reads.
            file.seek(0)
            with open_image(file.read()) as reader:
                return _TOO_MANY_PIXELS if reader.pixels > MAX_PIXELS else None
        # Pillow would hand some others, such as PostScript, to a program that runs them.
        if kind not in map(Image.registered_extensions().get, SUFFIXES):
            return Failure(f"{kind} is not a format that is read. Send a JPEG, a PNG or a TIFF.")
        if pixels > MAX_PIXELS:
            return _TOO_MANY_PIXELS
    return None


def _outcome(result: Caption | Exception) -> Caption | Failure:
    if isinstance(result, Caption):
        return result
    return _TOO_MANY_PIXELS if TOO_LARGE in str(result) else Failure(str(result).removeprefix("image: "))
