"""The review's routes and its database."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import requests
from PIL import Image

from modcap.data.datasets.custom import Custom
from modcap.errors import DataError
from modcap.serve.review.database import FORMAT_VERSION, Database

FORMATS = Path(__file__).parent / "formats"


def checked(client):
    return {name: " / ".join(captions) for name, captions in client.shown(show="checked").items()}


def test_the_folder_gets_the_apis_captions_and_is_not_written_to(start, folder, captioner, tmp_path):
    good = sorted(folder.iterdir())
    (folder / "broken.jpg").write_bytes(b"words")
    (folder / "link.png").symlink_to(shutil.copy(good[0], tmp_path / "outside.png"))
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    client = start(folder, db=tmp_path / "review.db")
    assert client.captioned()["failed"] == 1
    *items, broken = client.find()
    assert [item["name"] for item in items] == [path.name for path in good]
    expected = captioner.caption(good, n_best=3)
    assert [item["caption"] for item in items] == [caption.text for caption in expected]
    assert [item["confidence"] for item in items] == pytest.approx([c.confidence for c in expected], abs=1e-4)
    assert items[0]["alternatives"] == [other.text for other in expected[0].alternatives]
    assert broken["error"] == "broken.jpg: not an image."
    assert client.check(items[0], "a field").ok
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before

    assert client.get(f"api/items/{items[0]['id']}/picture").headers["Content-Type"] == "image/jpeg"
    good[0].unlink()
    good[0].symlink_to(tmp_path / "outside.png")
    ids = items[0]["id"], broken["id"], 999, 10**30
    assert [client.get(f"api/items/{id}/picture").status_code for id in ids] == [404, 422, 404, 422]


def test_a_change_needs_the_latest_revision_and_is_kept_in_the_history(start, folder):
    client = start(folder)
    item = client.find()[0]
    first = client.check(item, "  one\nfield ").json()
    stale = client.check(item, "two fields")
    assert (stale.status_code, stale.json()["item"]["own"]) == (409, ["one field"])
    assert [client.check(first, text).status_code for text in (" ", "...", "x" * 15_001)] == [422] * 3
    assert client.check(first, None).json()["own"] == []
    assert client.check(item, "as if nothing had happened").status_code == 409
    assert [change["captions"] for change in client.get(f"api/items/{item['id']}/history").json()] == [
        [],
        ["one field"],
    ]


def test_checks_survive_a_moved_folder_changed_files_and_a_new_model(serving, folder, model, tmp_path):
    with serving(folder) as client:
        client.captioned()
        old = client.find()
        for item in old[:4]:
            client.check(item, f"was {item['name']}")
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "sub").mkdir()
    (moved / "00.png").rename(moved / "sub" / os.fsdecode(b"caf\xe9.png"))
    (moved / "01.png").rename(tmp_path / "away.png")
    shutil.copy(moved / "11.png", moved / "02.png")
    with serving(moved) as client:
        client.captioned()
        assert checked(client) == {"03.png": "was 03.png", "sub/caf\\udce9.png": "was 00.png"}
        (replaced,) = client.find(show="changed")
        assert (replaced["name"], replaced["earlier"]) == ("02.png", ["was 02.png"])
        assert replaced["confidence"] == pytest.approx(old[11]["confidence"], abs=1e-4)
    (tmp_path / "away.png").rename(moved / "01.png")
    with serving(moved, model=model.parents[1] / "v2" / "subwords") as client:
        client.captioned()
        back = client.find()[0]
        assert (back["own"], back["earlier"]) == (["was 01.png"], [])
        assert back["caption"] and back["confidence"] != pytest.approx(old[1]["confidence"], abs=1e-3)
        assert len(client.find(order="worth")) == 12


def test_a_kill_loses_no_confirmed_change(serving, folder, model):
    command = [sys.executable, "-m", "modcap", "serve", model, folder, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, requests.Session() as session:
        try:
            session.trust_env = False
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            for id in session.get(f"{address}api/find").json():
                assert session.put(f"{address}api/items/{id}", json={"captions": [f"number {id}"], "revision": 0}).ok
            with pytest.raises(DataError, match="open in another server"):
                Database(folder / "modcap-review.db")
        finally:
            process.kill()
    with serving(folder) as client:
        assert list(checked(client).values()) == [f"number {id}" for id in range(1, 13)]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_review_of_every_released_format_opens(start, model, tmp_path, version):
    client = start(model.parent / "images", db=Path(shutil.copy(FORMATS / f"v{version}.db", tmp_path)))
    client.captioned()
    histories = {
        item["name"]: [
            {"caption": " / ".join(change["captions"]) or None, "time": change["time"]}
            for change in client.get(f"api/items/{item['id']}/history").json()
        ]
        for item in client.find()
    }
    assert {"checked": checked(client), "histories": histories} == json.loads(
        (FORMATS / f"v{version}.json").read_bytes()
    )
    assert not any(item["earlier"] for item in client.find(order="worth"))
    assert client.check(client.find()[0], "one more").ok


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("PRAGMA user_version = 999", "later modcap"),
        ("PRAGMA application_id = 0", "another program's"),
        ("", "damaged"),
    ],
)
def test_a_file_that_is_not_ours_to_change_is_left_as_it_is(tmp_path, change, reason):
    Database(path := tmp_path / "a.db").close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(change)
    if not change:
        path.write_text("my notes\n" * 100)
    before = path.read_bytes()
    with pytest.raises(DataError, match=reason):
        Database(path)
    assert path.read_bytes() == before


def test_words_are_found_at_their_start_in_any_case_and_script(start, folder):
    client = start(folder)
    client.captioned()
    for item, text in zip(client.find(), ["Two ÉCLAIRS, 50% off", "two scarves", "一只黑猫"], strict=False):
        client.check(item, text)
    found = {"éclair TWO": [0], "two": [0, 1], "carves": [], "黑猫": [2], "_": [], "01": [1], "%": [0], "(50%)": [0]}
    found |= {'"scarves"': [1], "scarves, two!": [1], "“two scarves”": [1], '"scarves two"': [], "two - off": [0]}
    for words, numbers in found.items():
        assert [item["name"] for item in client.find(show="checked", words=words)] == [f"0{n}.png" for n in numbers]


def test_exports_mark_what_was_checked_and_the_shown_command_trains_on_it(start, folder, cli, tiny, monkeypatch):
    client = start(folder)
    client.captioned()
    assert client.get("api/training/file").status_code == 422
    items, texts = client.find(), ["=1+1", "['a list']", 'a "café", too', *(f"field {n}" for n in range(7))]
    for item, text in zip(items, texts, strict=False):
        client.check(item, text)
    rows = client.get("api/export?format=json").json()
    assert rows[9:11] == [
        {"image": "09.png", "caption": "field 6", "checked": True},
        {"image": "10.png", "caption": client.find()[10]["captions"][0], "checked": False},
    ]
    table = list(csv.DictReader(io.StringIO(client.get("api/export?format=csv").content.decode("utf-8-sig"))))
    assert [row["caption"] for row in table[:3]] == ["'=1+1", *texts[1:3]]
    assert client.get("api/export?format=parquet").content.startswith(b"PAR1")
    assert "no coordinate system" in client.get("api/export?format=geojson").json()["detail"]

    monkeypatch.chdir(folder.parent)
    training = client.get("api/training").json()
    Path(training["file"]).write_bytes(client.get("api/training/file").content)
    records = Custom(training["file"], str(folder)).located()
    assert [(r.image, r.captions) for r in records] == [(folder / f"0{n}.png", (texts[n],)) for n in range(10)]
    train, serve = map(shlex.split, training["commands"])
    assert train[:3] == ["modcap", "train", "best/custom"]
    small = ["train_cfg.max_epochs=1", "metrics=[CIDEr]"]
    cli("train", tiny, *train[3:], "--device", "cpu", "--cfg-options", *small)
    assert (Path(serve[2], "config.json").is_file(), serve[3]) == (True, str(folder))


def test_tiles_match_the_caption_command_on_the_map_and_in_pixels(start, model, write_raster, cli, tmp_path):
    (folder := tmp_path / "scenes").mkdir()
    values = np.random.default_rng(0).integers(1, 3000, (4, 128, 160), dtype=np.uint16)
    values[:, 64:, :64] = 0
    write_raster(folder / "a.tif", values, (500_000, 4_000_000), crs="EPSG:32633", nodata=0)
    (folder / "b.tif").write_bytes(b"words")
    client = start(folder, tile=64, loading={"bands": [4, 3, 2], "stretch": [0, 3000]})
    progress = client.captioned()
    assert (progress["all"], progress["failed"]) == (6, 1)
    tile = client.find()[2]
    assert tile["window"] == [96, 0, 64, 64]
    flags = ["--tile", 64, "--bands", "4,3,2", "--stretch", "0,3000", "--device", "cpu"]
    cli("caption", model, folder / "a.tif", *flags, "--output", tmp_path / "a.geojson")
    ours, theirs = client.get("api/export?format=geojson").json(), json.loads((tmp_path / "a.geojson").read_text())
    places = [[(f["geometry"], f["properties"]["caption"]) for f in own["features"]] for own in (ours, theirs)]
    assert places[0] == places[1]
    assert client.get("api/export?format=gpkg").content.startswith(b"SQLite")

    client.check(tile, "noise")
    ZipFile(io.BytesIO(client.get("api/training/file").content)).extractall(tmp_path / "checked")
    (record,) = Custom(str(tmp_path / "checked" / "captions.jsonl")).located()
    expected = values[[3, 2, 1], :64, 96:].transpose(1, 2, 0) * (255 / 3000)
    assert record.captions == ("noise",)
    assert np.abs(np.asarray(Image.open(record.image)) - expected).max() < 0.51
    assert client.get("api/training").json()["commands"][-1].endswith("--bands=4,3,2 --stretch=0,3000 --tile 64")
    overview = np.asarray(Image.open(io.BytesIO(client.get(f"api/scenes/{tile['file']}/overview").content)))
    assert overview.shape == (128, 160, 3)
    assert overview[80:, :48].mean() < 5 < 100 < overview[:48].mean()
