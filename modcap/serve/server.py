"""Starts and stops the server."""

import asyncio
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import uvicorn

from modcap import Captioner
from modcap.errors import ConfigError
from modcap.serve.access import token_for
from modcap.serve.app import create_app
from modcap.serve.review.database import open_database
from modcap.serve.review.review import Review
from modcap.serve.settings import DATABASE_NAME, Settings
from modcap.serve.uploads import Batcher, Uploads
from modcap.utils.console import log
from modcap.utils.plugins import import_plugin

_USUAL_BATCH = 16
STALL_SECONDS = 3  # How long a server that is stopping waits for a client to send, or to read.


class Server(uvicorn.Server):
    """Finishes the requests in hand when it stops, but does not wait for a client that has stalled.

    uvicorn's own ``timeout_graceful_shutdown`` would also cancel the requests that a slow model is still captioning.
    """

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        while True:
            await asyncio.sleep(STALL_SECONDS)
            connection: Any
            for connection in list(self.server_state.connections):
                is_sending = connection.cycle and connection.cycle.more_body
                if is_sending or connection.transport.get_write_buffer_size():
                    connection.transport.abort()


def serve(settings: Settings) -> None:
    """Run until Ctrl+C or SIGTERM, and then finish the requests in hand."""
    with prepared(settings) as (server, listener, address):
        # uvicorn raises the signal again when it has stopped, and SIGTERM would end the process there and then.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            log(f"Open {address} in a browser. Press Ctrl+C here to stop.")
            server.run([listener])
    log("Stopped.")


@contextmanager
def prepared(settings: Settings) -> Iterator[tuple[uvicorn.Server, socket.socket, str]]:
    """Give a server that is ready to run, its socket, and its page's address. The model is slow, so it loads last."""
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        host, port, *_ = listener.getsockname()
        token, database, review = token_for(host), None, None
        if settings.folder:
            home = settings.db or settings.folder / DATABASE_NAME
            database = stack.enter_context(open_database(home, is_named=settings.db is not None))
        captioner, uploads, idle = _model(settings), None, threading.Event()
        idle.set()
        if captioner:
            batch_size = settings.batch_size
            if batch_size is None:
                batch_size = min(captioner.backend.batch_size, _USUAL_BATCH)
            batcher = stack.enter_context(closing(Batcher(captioner, batch_size)))
            settings, uploads, idle = replace(settings, batch_size=batch_size), Uploads(batcher), batcher.idle
        if database:
            review = stack.enter_context(closing(Review(settings, database, captioner, idle)))
        app = create_app(settings, uploads, review, token)
        # Unlike httptools, which uvicorn prefers where it is installed, h11 limits the size of a request's headers.
        server = Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", http="h11"))
        query = f"?token={token}" if token else ""
        yield server, listener, f"http://{_host_in_url(host)}:{port}/{query}"


def _model(settings: Settings) -> Captioner | None:
    if not settings.model:
        for plugin in settings.loading.get("plugins", ()):  # They may have writers.
            import_plugin(plugin)
        return None
    captioner = Captioner.load(settings.model, **settings.loading)
    return captioner.with_decoding(prompt=settings.prompt, length=settings.length, prepend=settings.prepend)


def _host_in_url(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host}, port {port}: {reason}. Try another --port or --host.") from error
    # Connections inherit this. Without it, an answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
