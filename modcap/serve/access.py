"""Decides who is answered, and how large and slow a request may be. Both rules hold for every route.

Without a token, only this machine's programs and the server's own page are answered.
"""

import asyncio
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modcap.errors import ConfigError

_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Referrer-Policy": "same-origin"}
CHAT_PATH, MODELS_PATH = "/v1/chat/completions", "/v1/models"
# The OpenAPI page tells nothing of the model or the folder, and is where a browser's user can enter the token.
_WITHOUT_TOKEN = re.compile(r"/healthz|/docs|/openapi\.json|/static-offline-docs/[\w.-]+")
MAX_UPLOAD_BYTES = 32 * 2**20
MAX_BYTES = 64 * 2**10  # For a route that takes no images. The longest caption has 24 KB as escaped JSON.
MAX_SECONDS = 120


def token_for(address: str) -> str | None:
    """Give ``MODCAP_TOKEN``; or else a new token, unless only this machine can reach ``address``."""
    if token := os.environ.get("MODCAP_TOKEN"):
        if not re.fullmatch(r"[\w.~-]+", token, re.ASCII):
            raise ConfigError("MODCAP_TOKEN goes in an address, so it may have only letters, digits and . _ ~ -")
        return token
    return None if _is_loopback(address) else secrets.token_urlsafe(24)


def _is_loopback(name: str | None) -> bool:
    with suppress(ValueError):
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    return False


class Access:
    """ASGI middleware that refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._own_answer(Request(scope)) if scope["type"] == "http" else None
        await (answer or self.app)(scope, receive, send_with_headers)

    def _own_answer(self, request: Request) -> Response | None:
        """Give a refusal, or the redirect that sets the token's cookie; or ``None`` to let the request through."""
        host, path = request.headers.get("host", ""), request.scope["path"]
        try:
            address, origin = urlsplit(f"//{host}"), urlsplit(request.headers.get("origin", f"//{host}"))
            cookie = f"modcap-{address.port}"  # A browser shares cookies among a host's ports.
        except ValueError:
            return refusal(path, 400, "the Host or Origin header is not an address.")
        # Any site can make its own name lead to this machine, and so pass for the page's own origin.
        if not self.token and not _is_loopback(address.hostname):
            return refusal(path, 403, "this server answers only as localhost. For another name, set MODCAP_TOKEN.")
        follows_link = path == "/" and request.headers.get("sec-fetch-mode") == "navigate"
        from_elsewhere = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if origin.netloc != host or (from_elsewhere and not follows_link):
            return refusal(path, 403, "another site's page may not use this server.")
        if not self.token or _WITHOUT_TOKEN.fullmatch(path):
            return None
        if path == "/" and self._is_token(request.query_params.get("token", "")):
            response = RedirectResponse("./", 303)
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (scheme.lower() == "bearer" and self._is_token(bearer)) or self._is_token(request.cookies.get(cookie, "")):
            return None
        cure = 'Open the address that modcap serve printed, or send "Authorization: Bearer TOKEN".'
        return refusal(path, 401, f"this server needs its token. {cure}", {"WWW-Authenticate": "Bearer"})

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), (self.token or "").encode())


def refusal(path: str, status: int, reason: str, headers: Mapping[str, str] | None = None) -> Response:
    """Say why a request has failed, in the form that the clients of its path read."""
    if path not in (CHAT_PATH, MODELS_PATH):
        return JSONResponse({"detail": reason}, status, headers)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": reason, "type": kind, "param": None, "code": None}}, status, headers)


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
            await refusal(scope["path"], 413, too_large)(scope, receive, send)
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
