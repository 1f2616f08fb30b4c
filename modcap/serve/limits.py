"""How large a request may be, and how long it may take to arrive. The limits hold for every route."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 32 * 2**20
MAX_BYTES = 64 * 2**10  # For a route that takes no images. The longest caption has 24 KB as escaped JSON.
MAX_SECONDS = 120


class Limits:
    """ASGI middleware that stops reading a request once it is too large or too slow.

    Args:
        upload_paths: The routes that take images, and so may be sent more.
    """

    def __init__(self, app: ASGIApp, upload_paths: tuple[str, ...]) -> None:
        self.app, self.upload_paths = app, upload_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self.upload_paths:
            max_bytes = MAX_UPLOAD_BYTES
            too_large = f"a request may have at most {max_bytes >> 20} MB. Send smaller or fewer images."
        else:
            max_bytes = MAX_BYTES
            too_large = f"a request to this address may have at most {max_bytes >> 10} KB."
        if int(Headers(scope=scope).get("content-length", 0)) > max_bytes:
            await JSONResponse({"detail": too_large}, 413)(scope, receive, send)
            return
        received, is_whole = 0, False
        deadline = asyncio.get_running_loop().time() + MAX_SECONDS

        async def receive_within_limits() -> Message:
            nonlocal received, is_whole
            if is_whole:  # A download is listening for its client to leave, which has no deadline.
                return await receive()
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError as error:
                too_slow = f"the request did not arrive whole within {MAX_SECONDS} seconds."
                raise HTTPException(408, too_slow, {"Connection": "close"}) from error
            received += len(message.get("body", b""))
            if received > max_bytes:  # A chunked request states no length.
                raise HTTPException(413, too_large)
            is_whole = not message.get("more_body")
            return message

        await self.app(scope, receive_within_limits, send)
