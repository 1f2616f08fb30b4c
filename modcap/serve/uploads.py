"""Receiving uploaded images, within stated limits."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO, NamedTuple

from fastapi import HTTPException, Request
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from modcap.data.images import SUFFIXES
from modcap.data.readers import MAX_PIXELS, TOO_LARGE, open_image
from modcap.inference.types import Caption
from modcap.serve.batching import Batcher

MAX_REQUESTS = 64  # In hand at once.
MAX_FILES = 64


class Failure(NamedTuple):
    """Why an upload has no caption, and the status of a request that has nothing better."""

    reason: str
    status: int = 422


_TOO_MANY_PIXELS = Failure(f"it has over {MAX_PIXELS:,} pixels. Send a smaller copy.", 413)


class Uploads:
    """Turns requests into captions. It is used on the event loop alone."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._in_hand = batcher, 0

    async def caption(self, request: Request, in_detail: bool = False) -> list[tuple[str, Caption | Failure]]:
        """The name of each file that is sent as ``image``, with its result."""
        async with self._admitted(request) as form:
            files = [file for file in form.getlist("image") if isinstance(file, UploadFile)]
            if not files or len(files) < len(form.getlist("image")):
                raise HTTPException(422, 'send each image as a multipart file named "image": curl -F image=@photo.jpg')
            if len(files) > MAX_FILES:
                raise HTTPException(413, f"a request may have at most {MAX_FILES} images. Send them in several.")
            refusals = await run_in_threadpool(lambda: [_refusal(file.file) for file in files])
            wanted = [file.file for file, refusal in zip(files, refusals, strict=True) if not refusal]
            results = iter(await asyncio.wrap_future(self._batcher.submit(wanted, in_detail)) if wanted else [])
        outcomes = [refusal or _outcome(next(results)) for refusal in refusals]
        return [(file.filename or "", outcome) for file, outcome in zip(files, outcomes, strict=True)]

    @asynccontextmanager
    async def _admitted(self, request: Request) -> AsyncIterator[FormData]:
        """A request that is refused is not read, so overload takes no memory."""
        if self._in_hand >= MAX_REQUESTS:
            raise HTTPException(429, "the queue is full. Try again shortly.", {"Retry-After": "1"})
        self._in_hand += 1
        form = FormData()
        try:
            yield (form := await _form(request))
        finally:
            self._in_hand -= 1
            await form.close()


async def _form(request: Request) -> FormData:
    try:
        return await request.form()
    except ClientDisconnect as error:
        raise HTTPException(400, "the request did not arrive whole.") from error


def _refusal(file: IO[bytes]) -> Failure | None:
    """From the header alone. What cannot be opened is left to the captioner, which says why not."""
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
