import json
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from PIL import Image

from modcap import Captioner
from modcap.errors import MissingExtraError
from modcap.inference.backends.base import Backend
from modcap.inference.types import Caption
from modcap.serve.review import sources
from modcap.serve.server import prepared
from modcap.serve.settings import Settings

FORMATS = Path(__file__).parents[1] / "formats"
CORNER = 500_000, 4_000_000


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

    def check(self, item, *captions):
        """Check these captions, or with ``None`` take the check back."""
        seen = {name: item[name] for name in ("revision", "given_version")}
        return self.put(f"api/items/{item['id']}", json={"captions": None if None in captions else captions, **seen})

    def shown(self, **query):
        return {item["name"]: item["captions"] for item in self.find(**query)}

    def learned(self):
        return self.until(lambda progress: progress["learning"]["revision"] == progress["revision"])

    def plan(self, **query):
        return self.get("api/files/plan", params=query).json()

    def save_to_files(self, **query):
        plan = self.plan(**query)
        assert plan["problems"] == []
        return self.post("api/files", json={"form": plan["form"], "token": plan["token"]}).json()

    def preview(self, action, query=None, first=None, **edit):
        body = {"edit": {"action": action, **edit}, "first": first}
        return self.post("api/bulk/preview", params=query, json=body).json()

    def change_many(self, action, **options):
        return self.post("api/bulk", json={"token": self.preview(action, **options)["token"]}).json()


class Shades(Backend):
    """Stands in for a model: its caption and its embedding are a picture's colours. It waits once ``allowed`` is 0."""

    gives_confidence = gives_embeddings = True

    def __init__(self):
        self.allowed = 10**9

    def identity(self):
        return "shades"

    def caption(self, pictures, options):
        deadline = time.monotonic() + 60
        while self.allowed <= 0 and time.monotonic() < deadline:
            time.sleep(0.01)
        self.allowed -= len(pictures)
        return {key: self._caption(picture) for key, picture in pictures.items()}

    def _caption(self, picture):
        colours = np.asarray(picture.resize((2, 2)), np.float32).ravel() / 255
        text = "shade {} {} {}".format(*picture.resize((1, 1)).getpixel((0, 0)))
        return Caption(
            text, 0.5 if self.gives_confidence else None, embedding=colours if self.gives_embeddings else None
        )


@pytest.fixture
def shades():
    yield (backend := Shades())
    backend.allowed = 10**9


@pytest.fixture
def colours(tmp_path):
    """Makes a folder with an image for each name. They are red, green and blue in turn, and no two are the same."""

    def make(*names):
        for number, name in enumerate(names):
            (path := tmp_path / "colours" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), tuple(number // 3 * 3 + 150 * (number % 3 == n) for n in range(3))).save(path)
        return tmp_path / "colours"

    return make


@pytest.fixture
def squares(tmp_path, write_raster):
    """A ``folder`` with one scene of squares of 100 m, whose ``kinds`` are red, green and blue."""
    (folder := tmp_path / "scenes").mkdir()
    kinds = np.array([[0, 1, 2, 0], [1, 0, 1, 2], [2, 0, 1, 0]])
    values = (40 + 150 * np.eye(3)[kinds]).repeat(50, axis=0).repeat(50, axis=1).transpose(2, 0, 1)
    noise = np.random.default_rng(0).integers(0, 9, values.shape)
    write_raster(folder / "a.tif", (values + noise).astype(np.uint8), CORNER, crs="EPSG:32633")
    return SimpleNamespace(folder=folder, kinds=kinds)


@pytest.fixture
def layer(tmp_path):
    """Writes named polygons, whose corners are in metres right of and below the corner of ``squares``."""

    def feature(name, ring):
        corners = [[CORNER[0] + x, CORNER[1] - y] for x, y in [*ring, ring[0]]]
        return {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": {"type": "Polygon", "coordinates": [corners]},
        }

    def write(**rings):
        content = {"type": "FeatureCollection", "features": [feature(*each) for each in rings.items()]}
        content["crs"] = {"type": "name", "properties": {"name": "EPSG:32633"}}
        (path := tmp_path / "layer.geojson").write_text(json.dumps(content))
        return path

    return write


@pytest.fixture(autouse=True)
def _exiftool_only_on_request(request, monkeypatch):
    """Spares each server the start of ExifTool, as if that were not installed."""

    def missing(purpose):
        raise MissingExtraError(f"{purpose} needs ExifTool.")

    if "exiftool" not in request.fixturenames:
        monkeypatch.setattr(sources, "Library", missing)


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
    def serve(folder=None, model=model, loading=None, port=0, **flags):
        if isinstance(backend := model, Backend):
            monkeypatch.setattr("modcap.inference.captioner.open_backend", lambda *_: backend)
            model = f"stand-in:{backend.identity()}"
        settings = Settings(
            model and str(model), folder, port=port, loading={"device": "cpu"} | (loading or {}), **flags
        )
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


@pytest.fixture
def visit(browser):
    """Opens a server's page, and afterwards checks that it asked no other server and raised no error."""
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    context, trouble = browser.new_context(reduced_motion="reduce"), []

    def go(client, path="", size=None):
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda r: r.url.startswith((client.root, "data:", "blob:")) or trouble.append(r.url))
        if size:
            page.set_viewport_size({"width": size[0], "height": size[1]})
        page.goto(client.address + path)
        return page

    yield go
    context.close()
    assert not trouble
