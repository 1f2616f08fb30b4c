"""A stand-in on loopback for a server that speaks OpenAI's chat completions."""

import base64
import io
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from PIL import Image


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetched.append(self.path)
        models = {"data": [{"id": "gemma3:4b"}]}
        self.send(*((200, models) if self.path == "/v1/models" else (404, "no such page")))

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(content := self.rfile.read(length)) < length:  # A job that stops drops its requests.
            return
        body = json.loads(content)
        image, text = body["messages"][0]["content"]
        jpeg = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
        red = round(Image.open(io.BytesIO(jpeg)).getpixel((0, 0))[0], -1)
        request = SimpleNamespace(
            body=body, headers=self.headers, jpeg=jpeg, red=red, prompt=text["text"], time=time.monotonic()
        )
        self.server.requests.append(request)
        answer = self.server.answer(request) if self.path == "/v1/chat/completions" else (404, "no such page")
        if isinstance(answer, str):
            answer = {"message": {"content": answer}, "finish_reason": "stop"}
        if isinstance(answer, dict):
            answer = 200, {"choices": [answer]}
        if answer:
            self.send(*answer)

    def send(self, status, body, headers=()):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(port=0):
    """Give a server that keeps its ``requests``, and by default tells how red a picture is, to the nearest ten.

    Its ``answer(request)`` gives a text, a choice, ``(status, body, headers)``, or ``None`` to drop the connection.
    """
    with Server(("127.0.0.1", port), Handler) as server:
        server.requests, server.fetched, server.answer = [], [], lambda request: f"Red {request.red}."
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
