"""The public routes, over a real socket."""

import io
import socket
import struct
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest
from PIL import Image

from modcap import Captioner
from modcap.search.options import with_alternatives
from modcap.serve import access, uploads
from modcap.serve.access import token_for
from modcap.serve.review.background import Background
from modcap.serve.uploads import Batcher, Upload


@pytest.fixture
def images(scenes):
    return [record.image.read_bytes() for record in scenes.train[:6]]


def claiming(image, side):
    """A PNG whose header claims a size that its few pixels do not fill."""
    header = b"IHDR" + struct.pack(">II", side, side) + image[24:29]
    return image[:12] + header + struct.pack(">I", zlib.crc32(header)) + image[33:]


def test_captions_are_the_python_apis_in_order_and_a_broken_file_costs_the_others_nothing(start, captioner, images):
    client = start()
    assert client.get("healthz").status_code == 200
    answer = client.upload(images[0], b"words", images[1][:200], *images[1:])
    entries = answer.json()["captions"]
    assert answer.status_code == 200
    assert [entry["image"] for entry in entries] == [f"{n}.png" for n in range(8)]
    assert entries[1] == {"image": "1.png", "error": "not an image."}
    assert set(entries[2]) == {"image", "error"}
    expected = captioner.caption(images)
    assert [entry["caption"] for entry in [entries[0], *entries[3:]]] == [caption.text for caption in expected]
    confidences = [entry["confidence"] for entry in [entries[0], *entries[3:]]]
    assert confidences == pytest.approx([caption.confidence for caption in expected], abs=1e-3)


def test_bad_requests_are_told_why(start, images, monkeypatch):
    client = start()
    Image.new("RGB", (8, 8)).save(postscript := io.BytesIO(), "EPS")
    monkeypatch.setattr(uploads, "MAX_FILES", 2)
    monkeypatch.setattr(access, "MAX_UPLOAD_BYTES", 2**20)
    chunked = {
        "data": iter([b"--x\r\n" + b'Content-Disposition: form-data; name="image"; filename="a"\r\n\r\n', bytes(2**21)])
    }
    for answer, status, reason in [
        (client.upload(b"words"), 422, "0.png: not an image"),
        (client.upload(b""), 422, "not an image"),
        (client.upload(postscript.getvalue()), 422, "EPS is not a format"),
        (client.post("v1/captions", data={"image": "photo.jpg"}), 422, "multipart file"),
        (client.post("v1/captions", json={}), 422, "multipart file"),
        (client.upload(claiming(images[0], 9000)), 413, "over 64,000,000 pixels"),
        (client.upload(claiming(images[0], 90_000)), 413, "over 64,000,000 pixels"),
        (client.upload(*images[:3]), 413, "at most 2 images"),
        (client.upload(bytes(2**21)), 413, "at most 1 MB"),
        (client.post("v1/captions", headers={"Content-Type": "multipart/form-data; boundary=x"}, **chunked), 413, "MB"),
    ]:
        assert (answer.status_code, reason in answer.json()["detail"]) == (status, True), answer.text
    assert client.upload(images[0]).status_code == 200


def test_a_full_queue_answers_429_and_a_stop_finishes_those_in_hand(start, gate, images, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_REQUESTS", 3)
    client = start()
    with ThreadPoolExecutor(4) as pool:
        answers = as_completed([pool.submit(client.upload, image) for image in images[:4]])
        refused = next(answers).result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        client.server.should_exit = True
        while client.server.servers[0].is_serving():
            time.sleep(0.01)
        gate.opened.set()
        assert [answer.result().status_code for answer in answers] == [200] * 3


def test_requests_that_wait_together_are_one_batch_and_each_gets_its_own(captioner, gate, images):
    with closing(Batcher(captioner, batch_size=4)) as batcher:
        futures = [batcher.submit([Upload(io.BytesIO(images[0]))])]
        assert gate.reached.wait(60)
        futures += [batcher.submit([Upload(io.BytesIO(image))]) for image in images[1:]]
        gate.opened.set()
        results = [future.result()[0] for future in futures]
    assert gate.sizes == [1, 4, 1]
    assert [r.confidence for r in results] == pytest.approx([c.confidence for c in captioner.caption(images)], abs=1e-4)


def test_a_request_that_fails_its_batch_fails_alone(captioner, gate, images):
    with closing(Batcher(captioner, batch_size=4)) as batcher:
        batcher.submit([Upload(io.BytesIO(images[0]))])
        assert gate.reached.wait(60)
        (closed := io.BytesIO()).close()
        bad, good = batcher.submit([Upload(closed)]), batcher.submit([Upload(io.BytesIO(images[1]))])
        gate.opened.set()
    assert isinstance(bad.exception(), ValueError)
    assert good.result()[0].text


def test_an_upload_is_answered_while_a_batch_of_the_folder_is_stuck(start, folder, images, monkeypatch):
    results, stuck, release = Captioner.results, threading.Event(), threading.Event()

    def slow(self, items, options):
        if options.embedding:
            stuck.set()
            release.wait(60)
        return results(self, items, options)

    monkeypatch.setattr(Captioner, "results", slow)
    client = start(folder)
    assert stuck.wait(60)
    status, waiting = client.upload(images[0]).status_code, client.get("api/progress").json()["waiting"]
    release.set()
    assert (status, waiting) == (200, 12)


def test_background_work_waits_while_an_upload_is_in_hand(captioner, gate, images):
    events, began, ended = [], threading.Event(), threading.Event()

    def steps():
        began.set()
        yield
        events.append("step")
        ended.set()

    with closing(Batcher(captioner, 4)) as batcher:
        batcher.submit([Upload(io.BytesIO(images[0]))]).add_done_callback(lambda _: events.append("upload"))
        with closing(Background(steps, batcher.idle)) as background:
            background.start()
            assert began.wait(60)
            gate.opened.set()
            assert ended.wait(60)
    assert events == ["upload", "step"]


@pytest.mark.parametrize(
    ("search", "options"),
    [
        ({"type": "BeamSearch"}, {"n_best": 3}),
        ({"type": "BeamSearch", "beam_size": 1}, {"n_best": 1}),
        ({"type": "Consensus"}, {"n_best": 3}),
        ({"type": "Sampling"}, {}),
    ],
)
def test_alternatives_never_widen_the_search(search, options):
    assert with_alternatives(search) == search | options


def test_other_hosts_and_other_sites_pages_are_refused(start, images):
    client = start()
    for headers, status in [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": client.root.rstrip("/"), "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "localhost:port"}, 400),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
    ]:
        assert client.upload(images[0], headers=headers).status_code == status, headers
    assert client.get("", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).status_code == 200
    assert client.get("page/..%2Fapp.py").status_code == client.get("page/app.py").status_code == 404


def test_only_loopback_goes_without_a_token(monkeypatch):
    monkeypatch.delenv("MODCAP_TOKEN", raising=False)
    assert token_for("127.0.0.1") is token_for("::1") is None
    assert len({token_for("0.0.0.0"), token_for("0.0.0.0"), token_for("::"), None}) == 4


def test_a_token_is_taken_as_a_header_or_from_the_printed_address(start, images, monkeypatch):
    monkeypatch.setenv("MODCAP_TOKEN", "open-sesame")
    client = start()
    assert client.get("healthz").status_code == 200
    assert {client.get(path).status_code for path in ("", "?token=wrong", "?token=é", "api/about", "v1/models")} == {
        401
    }
    assert client.upload(images[0], headers={"Authorization": "Bearer open"}).status_code == 401
    assert client.upload(images[0], headers={"Authorization": "Bearer open-sesame", "Host": "lab"}).status_code == 200
    assert client.get(client.address).url == client.root
    assert client.upload(images[0]).status_code == 200
    assert client.upload(images[0], headers={"Origin": "http://site.example"}).status_code == 403


def test_the_schema_has_the_public_routes_alone(start, folder):
    paths = set(start(folder).get("openapi.json").json()["paths"])
    assert paths == {"/healthz", "/v1/captions", "/v1/chat/completions", "/v1/models"}


def test_mistakes_in_the_command(cli, model, folder, monkeypatch):
    assert "is no folder" in cli("serve", model, folder / "00.png", fails=True).err
    assert "Name one after the model" in cli("serve", model, "--tile", 64, fails=True).err
    assert "between 16 and 4096" in cli("serve", model, folder, "--tile", 0, fails=True).err
    assert "batch size" in cli("serve", model, "--port", 0, "--batch-size", 0, fails=True).err
    assert "--db" in cli("serve", model, folder, "--port", 0, "--db", folder / "no" / "a.db", fails=True).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Try another --port" in cli("serve", model, "--port", taken.getsockname()[1], fails=True).err
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert 'pip install ".[serve]"' in cli("serve", model, fails=True).err
