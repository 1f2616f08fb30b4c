"""The seam: plugins add backends and writers, and nothing around them needs torch."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.inference import BACKENDS, WRITERS, Backend, Caption, Writer
from modcap.testing import check_backend, check_writer

PLUGIN = """
from modcap import ModcapError
from modcap.inference import BACKENDS, WRITERS, Backend, Caption, Writer

@BACKENDS.register_module("red")
class Redness(Backend):
    def __init__(self, name):
        self.name = name

    def identity(self):
        return f"red {self.name}"

    def caption(self, pictures, options):
        return {key: self.say(image) for key, image in reversed(pictures.items())}

    def say(self, image):
        red = image.getpixel((0, 0))[0]
        return ModcapError("it is too red.") if image.getextrema()[0] == (255, 255) else Caption(f"{self.name} {red}")

@WRITERS.register_module(".list")
class Lines(Writer):
    def write(self, path, rows):
        path.write_text("".join(f"{row['image']}={row['caption']}\\n" for row in rows), encoding="utf-8")
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "red.py").write_text(PLUGIN)
    (tmp_path / "photos").mkdir()
    for red in (10, 20, 30):
        Image.new("RGB", (32, 16), (red, 0, 0)).save(f"photos/{red}.png")
    for registry in (BACKENDS, WRITERS):
        monkeypatch.setattr(registry, "_parts", dict(registry.parts()))


def heavy_modules_after(code):
    code = f"import sys\n{code}\nprint(*{{'torch', 'mmengine'}} & sys.modules.keys())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_a_job_with_a_plugins_backend_and_writer_needs_no_torch(tmp_path):
    command = ["caption", "red:level", "photos", "--plugin", "red.py", "--output", "out.list"]
    assert heavy_modules_after(f"from modcap.cli import main; main({command})") == []
    assert (tmp_path / "out.list").read_text().splitlines() == [f"photos/{n}.png=level {n}" for n in (10, 20, 30)]


def test_the_review_of_a_plugins_backend_needs_no_torch():
    pytest.importorskip("fastapi")
    code = """
import time
from pathlib import Path
from fastapi.testclient import TestClient
from modcap.serve.server import prepared
from modcap.serve.settings import Settings
with prepared(Settings("red:level", Path("photos"), port=0, loading={"plugins": ["red.py"]})) as (server, _, address):
    client = TestClient(server.config.app, base_url=address)
    while client.get("api/progress").raise_for_status().json()["waiting"]:
        time.sleep(0.05)
    assert len(client.get("api/find?order=worth").json()) == 3
    assert client.get("api/export?format=json").json()[2]["caption"] == "level 30"
    assert "list" in client.get("api/formats").json()
    assert client.get("api/export?format=list").text.splitlines()[0] == "10.png=level 10"
    upload = {"image": Path("photos/20.png").read_bytes()}
    assert client.post("v1/captions", files=upload).json()["captions"][0]["caption"] == "level 20"
    assert [word["text"] for word in client.post("api/look", files=upload).json()["words"]] == ["level", "20"]
"""
    assert heavy_modules_after(code) == []


def test_a_tiles_error_stays_with_its_tile(cli, tmp_path):
    image = Image.new("RGB", (48, 16), (1, 0, 0))
    image.paste((255, 0, 0), (16, 0, 32, 16))
    image.paste((3, 0, 0), (32, 0, 48, 16))
    image.save("wide.png")
    said = cli("caption", "red:r", "wide.png", "--tile", 16, "--plugin", "red.py", "--output", "a.json", fails=True)
    assert "wide.png, the tile at 16,0: it is too red." in said.err
    rows = json.loads((tmp_path / "a.json").read_text())
    assert [(row["left"], row["caption"]) for row in rows] == [(0, "r 1"), (32, "r 3")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--beam-size", 3], "takes no --beam-size"),
        (["--confidence"], "confidence"),
        (["--show-attention", "figures"], "attention"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(cli, flags, message):
    assert message in cli("caption", "red:r", "photos", "--plugin", "red.py", *flags, fails=True).err


def test_a_job_does_not_resume_with_an_edited_backend(tmp_path):
    command = [sys.executable, "-m", "modcap", "caption", "red:r", "photos", "--plugin", "red.py", "--output", "a.csv"]
    subprocess.run(command, check=True)
    subprocess.run([*command, "--resume"], check=True)
    (tmp_path / "red.py").write_text(PLUGIN.replace("{self.name} {red}", "{red}"))
    refused = subprocess.run([*command, "--resume"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "model" in refused.stderr


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"caption": lambda self, pictures, options: {}}, "It lacks .*10.png"),
        ({"gives_confidence": True}, "sets gives_confidence, and gave none"),
        ({"identity": Backend.identity}, "must define the method identity"),
    ],
)
def test_a_backends_slip_is_named(members, message):
    sound = {"identity": lambda self: "a", "caption": lambda self, pictures, _: dict.fromkeys(pictures, Caption("a"))}
    BACKENDS.register_module("slip")(type("Slip", (Backend,), sound | members))
    with pytest.raises(ModcapError, match=message):
        Captioner.load("slip:a").caption(["photos/10.png"])


def test_an_unknown_backend_is_named():
    with pytest.raises(ModcapError, match='no backend "toy"'):
        Captioner.load("toy:a")


def test_our_own_backend_and_a_plugins_keep_the_contract(trained):
    check_backend(trained)
    Captioner.load("red:r", plugins=["red.py"])
    check_backend("red:r")
    check_writer(".list")


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".parquet", ".geojson", ".gpkg", ".txt"])
def test_our_writers_keep_the_contract(suffix):
    pytest.importorskip({".parquet": "pyarrow", ".geojson": "pyogrio", ".gpkg": "pyogrio"}.get(suffix, "json"))
    check_writer(suffix)


@pytest.mark.parametrize(
    ("answer", "promise"),
    [
        (lambda pictures: [Caption("a") for _ in pictures], "same keys"),
        (lambda pictures: {key: Caption("a", 0.5) for key in pictures}, "gives_confidence"),
        (lambda pictures: {key: Caption(f"one of {len(pictures)}") for key in pictures}, "rest of its batch"),
    ],
)
def test_the_check_finds_a_broken_backend(answer, promise):
    @BACKENDS.register_module("broken")
    class Broken(Backend):
        def identity(self):
            return "broken"

        def caption(self, pictures, options):
            return answer(pictures)

    with pytest.raises(AssertionError, match=promise):
        check_backend("broken:")


def test_the_check_finds_a_writer_that_drops_the_captions():
    @WRITERS.register_module(".names")
    class Names(Writer):
        def write(self, path, rows):
            path.write_text(" ".join(row["image"] for row in rows), encoding="utf-8")

    with pytest.raises(AssertionError, match="must hold the captions"):
        check_writer(".names")
