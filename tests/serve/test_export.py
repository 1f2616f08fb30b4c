"""What the review's downloads hold, and the commands that go with them."""

import io
import json
import shlex
import threading
from collections import Counter
from itertools import combinations
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner
from modcap.data.datasets.custom import Custom
from modcap.data.images.windows import Frame
from modcap.serve.review.background import SemanticSearch
from modcap.serve.review.export import areas, next_commands
from modcap.serve.review.store import Store


def tiles_of(*sizes):
    return [(f"{n}.tif", window) for n, size in enumerate(sizes) for window in Frame(*size).windows(64)]


def test_scenes_stay_whole_unless_one_has_over_a_third_of_the_tiles():
    assert set(areas(tiles_of((128, 128), (128, 128), (128, 128))).values()) == {"0.tif", "1.tif", "2.tif"}
    sizes = Counter(areas(tiles_of((512, 512), (128, 128), (128, 128))).values())
    assert sizes == {"1.tif": 4, "2.tif": 4} | {f"0.tif, part {n}": 8 for n in range(1, 9)}


def test_the_parts_of_a_scene_are_rectangles_that_share_no_pixel():
    area_of = areas(tiles_of((330, 400)))
    masks = {area: np.zeros((400, 330), bool) for area in area_of.values()}
    for (_, (left, top, width, height)), area in area_of.items():
        masks[area][top : top + height, left : left + width] = True
    assert all(mask.sum() == mask.any(0).sum() * mask.any(1).sum() for mask in masks.values())
    assert not any((one & other).any() for one, other in combinations(masks.values(), 2))


@pytest.mark.parametrize("sizes", [[(320, 128)], [(192, 128), (100, 100)], [(128, 128)] * 3])
def test_the_shown_command_trains_on_tiles_with_each_area_in_one_split(start, tmp_path, cli, tiny, monkeypatch, sizes):
    (folder := tmp_path / "scenes").mkdir()
    for n, (width, height) in enumerate(sizes):
        Image.fromarray(np.random.default_rng(n).integers(0, 255, (height, width, 3), np.uint8)).save(
            folder / f"{n}.png"
        )
    client = start(folder, tile=64)
    for item in client.find():
        client.check(item, f"a field at {item['window'][0]}")
    monkeypatch.chdir(tmp_path)
    extract, train, _ = map(shlex.split, client.get("api/training").json()["commands"])
    ZipFile(io.BytesIO(client.get("api/training/file").content)).extractall(extract[-1])
    table, column = (train[train.index(flag) + 1] for flag in ("--data", "--group-by"))
    rows = list(map(json.loads, Path(table).read_text().splitlines()))
    assert [row["source"] for row in rows] == [item["name"] for item in client.find()]
    for seed in range(20):
        records = Custom(table, columns={"group": column}, seed=seed).read()
        assert {record.split for record in records} == {"train", "val", "test"}
        assert len({(record.group, record.split) for record in records}) == len({row[column] for row in rows})
        assert not any(record.scene for record in records)
    if len(sizes) == 1:
        cli("train", tiny, *train[3:], "--device", "cpu", "--cfg-options", "train_cfg.max_epochs=1", "metrics=[CIDEr]")


def test_a_download_that_lacks_captions_says_so_in_its_name(start, folder, monkeypatch):
    def name(answer):
        return answer.headers["Content-Disposition"].split('"')[1]

    results, go = Captioner.results, threading.Event()
    monkeypatch.setattr(
        Captioner, "results", lambda *given: (not given[2].embedding or go.wait(60)) and results(*given)
    )
    (folder / "broken.png").write_bytes(b"words")
    client = start(folder)
    client.check(client.find()[0], "a field")
    refused, unfinished = client.get("api/export?format=json"), client.get("api/export?format=json&unfinished=true")
    go.set()
    assert (refused.status_code, refused.json()["detail"]) == (409, "only 1 of 13 have a caption so far.")
    assert (name(unfinished), len(unfinished.json())) == ("captions-1-of-13.json", 1)
    client.captioned()
    assert name(client.get("api/export?format=json")) == "captions-12-of-13.json"
    (folder / "broken.png").unlink()
    assert name(client.get("api/export?format=json")) == "captions.json"


def test_the_csv_begins_with_the_mark_that_excel_needs_and_reads_back(start, folder, tmp_path):
    (client := start(folder)).captioned()
    client.check(client.find()[0], "un café")
    (table := tmp_path / "a.csv").write_bytes(client.get("api/export?format=csv").content)
    assert table.read_bytes().startswith(b"\xef\xbb\xbfimage,")
    assert Custom(str(table), str(folder)).located()[0].captions == ("un café",)


@pytest.mark.parametrize(
    ("folder", "written"),
    [
        (r"C:\Users\Zoë\photos", r"C:\Users\Zoë\photos"),
        (r"C:\Users\O'Neil\my photos & maps", '"C:\\Users\\O\'Neil\\my photos & maps"'),
        (r"\\nas\my share", r'"\\nas\my share\\"'),
        (r"\\nas\c$\100%", r'"\\nas\c$\100%"'),
        (r"C:\$(photos)", "FOLDER"),
        (r"C:\%TEMP%", "FOLDER"),
    ],
)
def test_commands_on_windows_are_quoted_for_cmd_and_powershell(monkeypatch, folder, written):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    unset = dict.fromkeys(["db", "captions", "columns", "tile", "overlap", "area", "polygons"])
    settings = SimpleNamespace(folder=PureWindowsPath(folder), loading={"bands": [4, 3, 2]}, **unset)
    (train, serve), note = next_commands(settings, "best/custom", "a.jsonl", hide_paths=False)
    assert train == f'modcap train best/custom --data a.jsonl --images {written} "--bands=4,3,2" --work-dir runs/a'
    assert serve == f'modcap serve runs/a/model {written} "--bands=4,3,2"'
    assert ("FOLDER" in note) == (written == "FOLDER")


def test_a_shared_server_tells_no_path_of_its_machine(start, folder, model, tmp_path, monkeypatch):
    def no_room(self, *arguments):
        with self.database.transaction() as connection:
            connection.execute("PRAGMA query_only = ON")
            connection.execute("DELETE FROM changes")

    monkeypatch.setenv("MODCAP_TOKEN", "open-sesame")
    monkeypatch.setattr(SemanticSearch, "_model", lambda self: Custom(str(tmp_path / "weights" / "a.json")).read())
    (folder / "broken.png").write_bytes(b"words")
    (folder / "broken.tif").write_bytes(b"II*\0" + bytes(range(200)))
    client = start(folder, db=tmp_path / "review.db")
    client.get(client.address)
    client.captioned()
    client.post("api/meaning")
    client.until(lambda progress: progress["meaning"]["error"])
    items = client.find()
    client.check(items[0], "a field")
    paths = ["about", "progress", "training", "training/file", "export?format=csv", "export?format=geojson"]
    paths += [f"items/{item['id']}/picture" for item in items[-2:]] + [f"scenes/{items[-1]['file']}"]
    said = [json.dumps(items), *(client.get(f"api/{path}").text for path in paths)]
    monkeypatch.setattr(Store, "change", no_room)
    said.append(client.check(items[1], "a field").text)
    assert said[-1].startswith('{"detail":"review.db was not written')
    assert [text for text in said if tmp_path.name in text or str(model.parent) in text] == []
    assert client.get("api/about").json()["model"] == "pcsftr"
    assert client.get("api/training").json()["commands"][-1].endswith("/model FOLDER --db DATABASE")
