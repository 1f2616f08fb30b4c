import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import requests

from modcap import Captioner
from modcap.serve.server import prepared
from modcap.serve.settings import Settings

FORMATS = Path(__file__).parents[1] / "formats"


class Client(requests.Session):
    """Of a server that runs in a thread."""

    def __init__(self, server, address, thread):
        super().__init__()
        self.thread = thread
        self.server, self.address, self.root, self.trust_env = server, address, address.partition("?")[0], False

    def request(self, method, path, **options):
        return super().request(method, path if "://" in path else self.root + path, timeout=60, **options)

    def upload(self, *contents, **options):
        files = [("image", (f"{n}.png", content)) for n, content in enumerate(contents)]
        return self.post("v1/captions", files=files, **options)

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(progress := self.get("api/progress").json()):
            assert time.monotonic() < deadline, progress
            time.sleep(0.03)
        return progress

    def captioned(self):
        return self.until(lambda progress: not progress["waiting"])

    def find(self, **query):
        ids = self.get("api/find", params=query).json()
        return self.get("api/items", params={"id": ids}).json() if ids else []

    def check(self, item, caption):
        return self.put(f"api/items/{item['id']}", json={"caption": caption, "revision": item["revision"]})


@pytest.fixture(scope="session")
def model():
    return FORMATS / "v1" / "pcsftr"


@pytest.fixture(scope="session")
def captioner(model):
    return Captioner.load(model, device="cpu")


@pytest.fixture
def folder(scenes, tmp_path):
    """Twelve different images, 00.png to 11.png."""
    (folder := tmp_path / "photos").mkdir()
    for number, record in enumerate(scenes.train[:12]):
        shutil.copy(record.image, folder / f"{number:02}.png")
    return folder


@pytest.fixture
def serving(model, monkeypatch):
    monkeypatch.delenv("MODCAP_TOKEN", raising=False)

    @contextmanager
    def serve(folder=None, model=model, loading=None, **flags):
        settings = Settings(str(model), folder, port=0, loading={"device": "cpu"} | (loading or {}), **flags)
        with prepared(settings) as (server, listener, address):
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                with Client(server, address, thread) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join()

    return serve


@pytest.fixture
def start(serving):
    """Starts a server that lasts as long as the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **flags: stack.enter_context(serving(*arguments, **flags))


@pytest.fixture
def gate(monkeypatch):
    """Holds every batch of uploads until ``opened`` is set, and records its size in ``sizes``."""

    class Gate:
        opened, reached, sizes = threading.Event(), threading.Event(), []

    results = Captioner.results

    def held(self, items, options):
        if not options.embedding and (items := list(items)):
            Gate.sizes.append(len(items))
            Gate.reached.set()
            assert Gate.opened.wait(60)
        return results(self, items, options)

    monkeypatch.setattr(Captioner, "results", held)
    yield Gate
    Gate.opened.set()
