"""Every route limits what it is sent, and no client keeps the server from stopping."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest

from modcap.serve import access, server, uploads
from modcap.serve.review import routes
from modcap.serve.review.items import MAX_CHARACTERS

HALF = "{} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {}\r\nContent-Length: 100\r\nExpect: 100-continue\r\n\r\n"
HALVES = [
    HALF.format("PUT /api/items/1", "application/json"),
    HALF.format("POST /v1/captions", "multipart/form-data; boundary=x"),
]


@contextmanager
def sent(client, request):
    """Gives the start of the answer to ``request``, and the stream of the rest."""
    with socket.create_connection(("127.0.0.1", urlsplit(client.root).port), timeout=30) as connection:
        connection.sendall(request.encode())
        with connection.makefile("rb") as answer:
            yield answer.readline(), answer


def test_every_route_refuses_a_large_request_and_the_longest_caption_fits(start, folder, monkeypatch):
    client = start(folder)
    large = bytes(access.MAX_BYTES + 1)
    for method, path in [("PUT", "api/items/1"), ("POST", "api/meaning"), ("GET", "healthz"), ("POST", "unknown")]:
        assert client.request(method, path, data=large).status_code == 413
    chunked = client.put("api/items/1", data=iter([large]), headers={"Content-Type": "application/json"})
    assert (chunked.status_code, "at most 64 KB" in chunked.json()["detail"]) == (413, True)
    longest = json.dumps(
        {"captions": ["𠀀" * MAX_CHARACTERS], "revision": 0}, ensure_ascii=False
    )  # As browsers send it.
    assert client.put("api/items/1", data=longest.encode(), headers={"Content-Type": "application/json"}).ok
    monkeypatch.setattr(access, "MAX_UPLOAD_BYTES", 2**20)
    for path in ("v1/captions", "api/look"):
        statuses = [client.post(path, files={"image": content}).status_code for content in (large, bytes(2**20))]
        assert statuses == [422, 413]


def test_the_pixel_limit_also_holds_for_a_raster_that_pillow_cannot_open(start, write_raster, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PIXELS", 1000)
    write_raster(tmp_path / "a.tif", np.ones((3, 64, 64), np.float32), (500_000, 4_000_000))
    assert start().upload((tmp_path / "a.tif").read_bytes()).status_code == 413


@pytest.mark.parametrize("half", HALVES, ids=["change", "upload"])
def test_half_a_request_is_given_up(start, folder, monkeypatch, half):
    monkeypatch.setattr(access, "MAX_SECONDS", 0.05)
    with sent(start(folder), half) as (_, answer):
        assert b"HTTP/1.1 408" in answer.read()


@pytest.mark.parametrize("half", HALVES, ids=["change", "upload"])
def test_half_a_request_does_not_keep_the_server_from_stopping(start, folder, monkeypatch, half):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.05)
    client = start(folder)
    with sent(client, half) as (first_line, answer):
        assert b"100 Continue" in first_line
        client.server.should_exit = True
        assert answer.read().strip() == b""


def test_a_download_that_nobody_reads_does_not_keep_the_server_from_stopping(start, folder, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(routes, "write_captions", lambda path, *_: path.write_bytes(bytes(64 * 2**20)) and 12)
    (client := start(folder)).captioned()
    with sent(client, "GET /api/export?format=json HTTP/1.1\r\nHost: localhost\r\n\r\n") as (first_line, _):
        assert b"200 OK" in first_line
        client.server.should_exit = True
        client.thread.join(30)
        assert not client.thread.is_alive()
