"""The guides' own files, commands and code, run as a new user would. Only the models and the data are shrunk."""

import csv
import json
import re
import runpy
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modcap
from modcap.inference import BACKENDS, WRITERS
from modcap.inference.backends import loading
from modcap.models.vlm.language_model import LanguageModel
from modcap.registry import ENCODER_BLOCKS, LOSSES, REWARDS

DOCS = Path(__file__).parents[1] / "docs"
ONE_EPOCH = {"train_cfg.max_epochs": 1, "metrics": ["BLEU", "CIDEr"]}
FEW_SCENES = ONE_EPOCH | {"dataset.num_images": 30}
SMALL = FEW_SCENES | {"prerequisites.scene.train_cfg.max_epochs": 1}
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "grace_hopper.jpg", "rocket.jpg"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MODCAP_CACHE", "cache")
    for registry in (ENCODER_BLOCKS, LOSSES, REWARDS):
        monkeypatch.setattr(registry, "_module_dict", dict(registry.parts()))
    for registry in (BACKENDS, WRITERS):
        monkeypatch.setattr(registry, "_parts", dict(registry.parts()))


@pytest.fixture
def follow(cli, capsys):
    """Save a page's titled blocks, run its Python blocks and modcap commands, and give what they print.

    Each training gets the next of ``options``, and the last of them once they run out. ``server`` takes the place of
    the reader's own.
    """

    def run(page, *options, server=None):
        printed, waiting = "", list(options)
        text = (DOCS / page).read_text(encoding="utf-8")
        if server:
            text = re.sub(r"--endpoint \S+", f"--endpoint {server.url}", text)
        for language, title, code in re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text, re.S | re.M):
            if title:
                Path(title).write_text(code)
            elif language == "python":
                exec(code, {})
                printed += capsys.readouterr().out
            elif language == "bash":
                for line in re.findall(r"^modcap (.*)", code, re.M):
                    arguments = shlex.split(line, comments=True)
                    if arguments[0] == "train":
                        own = waiting.pop(0) if len(waiting) > 1 else waiting[0]
                        arguments += ["--cfg-options", *(f"{key}={value}" for key, value in own.items())]
                    printed += cli(*arguments).out
        return printed

    return run


def draw(folder, names):
    Path(folder).mkdir(parents=True)
    for seed, name in enumerate(names):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype="uint8")).save(
            f"{folder}/{name}"
        )


def test_the_quick_start(follow):
    assert follow("quick-start.md", SMALL).count("CIDEr") == 3
    assert list(Path("figures").glob("*.png"))


def test_no_captions(follow, published, cli, monkeypatch):
    tiny = {"weights": str(published("idefics3")), "search.max_length": 6, "search.min_length": 4, "precision": "fp32"}
    monkeypatch.setitem(loading.SHORT_NAMES, "general", loading.ShortName("Tiny.", tiny))
    draw("photos", PHOTOS)
    lines = follow("guides/no-captions.md").splitlines()
    assert [line.partition("\t")[0] for line in lines[:5]] == [f"photos/{name}" for name in PHOTOS]
    with Path("captions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == len(list(Path("photos").glob("*.txt"))) == 5
    # The guide promises that the next one's commands take this file.
    assert json.loads(cli("inspect", "captions.csv", "--images", "photos", "--json").out)


def test_a_photo_library(follow, published, siglip, exiftool, write_raw, cli, monkeypatch):
    pytest.importorskip("pillow_heif")
    tiny = {"weights": str(published("idefics3")), "search.max_length": 6, "search.min_length": 4, "precision": "fp32"}
    monkeypatch.setitem(loading.SHORT_NAMES, "general", loading.ShortName("Tiny.", tiny))
    draw("photos", ["IMG_0001.JPG", "IMG_0002.HEIC", "scan.tif", "-夜\n.png"])
    write_raw("photos/IMG_0001.DNG")
    monkeypatch.setattr("modcap.inference.lists.THRESHOLD", -2)  # So every keyword fits.
    exiftool("photos/scan.tif", "-Description=Our first flat")
    follow("guides/photo-library.md")

    cli("caption", "general", "photos", "--keywords", "keywords.txt", "--output", "all.json")
    rows = {Path(row["image"]).name: row for row in json.loads(Path("all.json").read_text())}
    assert len(rows) == 4
    rows["scan.tif"]["caption"] = "Our first flat"
    for name, row in rows.items():
        image, sidecar = exiftool(f"photos/{name}"), exiftool(f"photos/{name}.xmp")
        assert image["XMP-dc:Description"] == sidecar["XMP-dc:Description"] == row["caption"]
        assert sidecar["XMP-dc:Subject"] == row["keywords"]
    assert exiftool("photos/IMG_0001.xmp")["XMP-dc:Description"] == rows["IMG_0001.JPG"]["caption"]
    assert json.loads(cli("inspect", "photos", "--json").out)["captions"] == 4


@pytest.fixture
def talkative(published, monkeypatch):
    """Makes ``general`` a tiny model that wants to say six sentences, and gives the prompts that it is asked."""
    tiny = {"weights": str(published("idefics3")), "precision": "fp32"}
    monkeypatch.setitem(loading.SHORT_NAMES, "general", loading.ShortName("Tiny.", tiny))
    step, prompts = LanguageModel.step, set()

    def scripted(self, state, token):
        prompts.add(self.prompt)
        script = self.vocabulary.encode("There are two boats on the sea. One. Two. Three. Four. Five.")
        logits, longer = step(self, state, token)
        logits[:, script[min(state.own[0][0].shape[2], len(script) - 1)]] += 100
        return logits, longer

    monkeypatch.setattr(LanguageModel, "step", scripted)
    return prompts


def test_length_and_wording(follow, talkative, cli):
    draw("photos/Rome", ["a.png"])
    draw("photos/Oslo", ["a.png"])
    assert follow("wording.md").count("\tohwx, There are two boats on the sea. One. Two. Three.\n") == 2
    assert talkative == {"Describe this photograph of Rome.", "Describe this photograph of Oslo."}
    short = cli("caption", "general", "photos", "--max-length", 150, "--prompt", "{folder}")
    assert (short.out.count("\tThere are two boats on the sea.\n"), short.err.count("add --length long")) == (2, 1)
    assert "--max-length" in cli("caption", "general", "photos", "--length", "long", "--max-length", 3, fails=True).err


def test_a_text_to_image_set(follow, talkative, stand_in):
    draw("set/cat", ["chelsea.png", "-猫 1.jpg"])
    draw("set/espresso", ["coffee.png"])
    first = set()

    def answer(request):
        first.add(Path("set/espresso/coffee.txt").read_text(encoding="utf-8"))
        return f"<think>Hm.</think>It is {request.prompt.split()[5]} 猫.\n\nThe light is soft."

    with stand_in() as server:
        server.answer = answer
        follow("guides/text-to-image.md", server=server)
    assert first == {"ohwx, There are two boats on the sea. One. Two. Three.\n"}
    assert {file.stem: file.read_text(encoding="utf-8") for file in Path("set").rglob("*.txt")} == {
        name: f"ohwx, It is {folder}, 猫. The light is soft.\n"
        for name, folder in [("chelsea", "cat"), ("-猫 1", "cat"), ("coffee", "espresso")]
    }


def test_a_teacher_and_its_student(follow, stand_in, monkeypatch):
    serving = pytest.importorskip("modcap.serve.server")
    from fastapi.testclient import TestClient

    def correct_every_caption(settings):
        with serving.prepared(replace(settings, port=0)) as (server, _, address):
            page = TestClient(server.config.app, base_url=address)
            for item in page.get("api/items", params={"id": page.get("api/find").json()}).json():
                change = {"captions": ["A wheat field."]} | {name: item[name] for name in ("revision", "given_version")}
                page.put(f"api/items/{item['id']}", json=change).raise_for_status()
            plan = page.get("api/files/plan").json()
            page.post("api/files", json={"form": plan["form"], "token": plan["token"]}).raise_for_status()

    monkeypatch.setattr(serving, "serve", correct_every_caption)
    draw("images", [f"{n}.png" for n in range(10)])
    draw("sample", [f"{n}.png" for n in range(8)])
    small = {"model.backbone": "{type: Timm, name: test_resnet, weights: null}", "metrics": "[CIDEr]"}
    with stand_in() as server:
        follow("guides/teacher.md", small, server=server)
    with Path("captions.csv").open(encoding="utf-8-sig") as file:
        assert [row["caption"] for row in csv.DictReader(file)] == ["A wheat field."] * 10
    assert len(server.requests) == 8


def test_some_captions(follow, published):
    pytest.importorskip("peft")
    draw("photos", PHOTOS)
    tiny = {"weights": str(published("idefics3")), "search.max_length": 4}
    assert "photos/rocket.jpg\t" in follow("guides/some-captions.md", ONE_EPOCH | tiny)
    assert Path("runs/vlm-custom-seed0/report.html").exists()


def test_shipping_a_model_to_transformers(cli, capsys):
    pytest.importorskip("transformers")
    draw("photos", PHOTOS)
    shutil.copytree(DOCS.parent / "tests" / "formats" / "v2" / "vlm", model := "runs/vlm-custom-seed0/model")
    text = (DOCS / "guides" / "ship.md").read_text(encoding="utf-8")
    cli(*shlex.split(re.findall(r"^modcap (export .* transformers .*)", text, re.M)[0]))
    exec(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)[0], {})
    printed = capsys.readouterr().out
    greedy = cli("caption", model, "photos/rocket.jpg", "--beam-size", 1, "--no-repeat-ngram", 0).out
    assert greedy == f"photos/rocket.jpg\t{printed}"


def test_a_geotiff(follow, siglip):
    pyogrio = pytest.importorskip("pyogrio")
    runpy.run_path(str(DOCS.parent / "tools" / "demo_mosaic.py"))["main"](side=32)
    backbone = {"type": "Timm", "name": "test_resnet", "weights": None, "image_size": 32}
    follow("guides/geotiff.md", {"model.backbone": backbone, "metrics": "[CIDEr]"})
    counts = [pyogrio.read_info(f"{name}.gpkg", "captions")["features"] for name in ("first", "planes", "map")]
    assert counts == [23, 9, 23]  # The blank corner has no caption, and the area touches 9 tiles.
    assert all(Image.open(name).width > 1000 for name in ("first.png", "map.png"))
    assert json.loads(Path("runs/polygons/model/config.json").read_text())["ground_size"] == 100
    parcels = [feature["properties"] for feature in json.loads(Path("parcels.geojson").read_text())["features"]]
    assert [parcel["name"] for parcel in parcels] == ["North quay", "Tank farm", "Terminal"]
    assert {parcel["caption"] for parcel in parcels} <= {path.name for path in Path("examples").iterdir()}
    assert set(parcels[0]) <= set(re.findall(r'"(\w+)":', (DOCS / "guides" / "geotiff.md").read_text()))


def test_reproducing_a_paper(follow):
    backbone = {"type": "Timm", "name": "test_resnet", "weights": None, "image_size": 64}
    scenes = {"dataset": {"type": "GeneratedScenes", "size": 64}, "model.backbone": backbone, "model.dim": 32}
    assert "p vs first" in follow("guides/reproduce.md", scenes | SMALL)


def test_the_annotated_config(follow):
    assert "would train scene/tune" in follow("guides/config.md", SMALL)
    assert json.loads(Path("runs/deeper-seed0/model/config.json").read_text())["model"]["decoder"]["num_layers"] == 2


def test_the_plugin_tutorial(follow):
    assert "NeighbourGate(kernel_size=3)" in follow("plugins.md", SMALL)
    assert "NeighbourGate" in Path("runs/my_config-seed0/model/config.json").read_text()
    assert sum(len(Path(name).read_text().splitlines()) for name in ("my_block.py", "my_config.py")) < 40


def test_the_loss_and_the_reward(follow):
    follow("guides/reward-and-loss.md", SMALL, FEW_SCENES)
    assert "loss_focal" in Path("runs/focal-seed0/history.json").read_text()
    assert "reward" in Path("runs/no_repeats-seed0/history.json").read_text()


def test_the_notebook(capsys, monkeypatch):
    train = modcap.train
    monkeypatch.setattr(modcap, "train", lambda config, options, **rest: train(config, options=SMALL, **rest))
    variables = {}
    for cell in json.loads((DOCS / "python-api.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    assert "skipped: missing.jpg" in capsys.readouterr().out
    assert "CIDEr" in variables["scores"]


def test_the_instant_model(follow):
    draw("tiles", [f"{n}.png" for n in range(8)])
    draw("new_tiles", ["a.png", "b.png", "c.png"])
    Path("captions.csv").write_text("image,caption\n" + "".join(f"{n}.png,Field {n % 2}.\n" for n in range(8)))
    printed = follow(
        "instant.md", {"model.backbone": "{type: Timm, name: test_resnet, weights: null}", "metrics": "[CIDEr]"}
    )
    assert "new_tiles/a.png\tField " in printed
    assert "c.png Two planes on a runway." in printed
