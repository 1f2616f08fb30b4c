"""A check belongs to a picture's content, whatever happens to the files' names."""

import io
import json
import os
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner
from modcap.serve.review.scan import SAMPLED, sample

FORMAT_1 = Path(__file__).parent / "formats" / "v1.db"


def check_first(client, count):
    client.captioned()
    for item in client.find()[:count]:
        assert client.check(item, f"was {item['name']}").ok


def exported(client):
    """The captions that the training set has, which are also those that the table marks as checked."""
    answer = client.get("api/training/file")
    rows = map(json.loads, answer.text.splitlines()) if answer.ok else []
    training = {row["image"]: row["captions"][0] for row in rows}
    table = client.get("api/export?format=json&unfinished=true").json()
    assert {row["image"]: row["caption"] for row in table if row["checked"]} == training
    return training


def rename(folder, steps):
    for step in steps.split():
        old, new = step.split(">")
        (folder / f"{old}.png").replace(folder / f"{new}.png")


def with_margins(path, colour):
    """An uncompressed picture of which 16 evenly spread blocks hold only the white margin."""
    pixels = np.full((16, 8192, 3), 255, np.uint8)
    pixels[:, 3000:5000] = colour
    Image.fromarray(pixels).save(path)
    os.utime(path, ns=(10**18, 10**18))


@pytest.mark.parametrize("while_serving", [False, True])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("01>00 02>01", {"00.png": "was 01.png", "01.png": "was 02.png"}),
        ("00>x 01>00 x>01", {"00.png": "was 01.png", "01.png": "was 00.png", "02.png": "was 02.png"}),
        ("00>x 05>00 x>05", {"01.png": "was 01.png", "02.png": "was 02.png", "05.png": "was 00.png"}),
    ],
)
def test_checks_follow_their_pictures_through_chains_and_swaps(serving, folder, steps, expected, while_serving):
    with serving(folder) as client:
        check_first(client, 3)
        name = client.get("api/training").json()["file"]
        rename(folder, steps)
        if while_serving:
            assert exported(client) == expected
            assert client.get("api/training").json()["file"] != name
    with serving(folder) as client:
        assert exported(client) == expected


def test_files_of_one_size_and_time_that_differ_only_inside_their_margins_are_told_apart(serving, tmp_path):
    with_margins(red := tmp_path / "a.tif", (200, 0, 0))
    with_margins(blue := tmp_path / "b.tif", (0, 0, 200))
    assert sample(red) == sample(blue)
    with serving(tmp_path) as client:
        check_first(client, 1)
        red.rename(tmp_path / "x")
        blue.rename(red)
        (tmp_path / "x").rename(blue)
        assert exported(client) == {"b.tif": "was a.tif"}
    blue.unlink()
    with_margins(tmp_path / "c.tif", (0, 200, 0))
    with serving(tmp_path) as client:
        client.captioned()
        assert exported(client) == {}


def test_copies_keep_their_own_checks_and_the_last_copy_keeps_the_check(serving, folder):
    for name in ("01.png", "02.png"):
        shutil.copy(folder / "00.png", folder / name)
    with serving(folder) as client:
        check_first(client, 2)
        rename(folder, "00>a 01>b")
        (folder / "02.png").unlink()
        assert exported(client) == {"a.png": "was 00.png", "b.png": "was 01.png"}
        shutil.copy(folder / "a.png", folder / "c.png")
        assert len(exported(client)) == 2
        (folder / "a.png").unlink()
        assert exported(client) == {"b.png": "was 01.png", "c.png": "was 00.png"}


def test_a_picture_that_changes_under_the_server_loses_its_check_until_it_returns(start, folder, captioner):
    check_first(client := start(folder), 2)
    first, second = client.find()[:2]
    original = (folder / "00.png").read_bytes()
    Image.new("RGB", (64, 64), "red").save(folder / "00.png")
    assert client.check(first, "for the old picture").status_code == 404
    Image.new("RGB", (64, 64), "blue").save(folder / "01.png")
    assert client.get(f"api/items/{second['id']}/picture").status_code == 404
    assert client.captioned()["changed"] == 2
    assert exported(client) == {}
    new = client.find(show="changed")[0]
    assert (new["own"], new["earlier"]) == ([], ["was 00.png"])
    assert new["confidence"] == pytest.approx(captioner.caption(folder / "00.png")[0].confidence, abs=1e-4)
    assert client.check(new, "red").json()["earlier"] == []
    assert [row["captions"] for row in client.get(f"api/items/{new['id']}/history").json()] == [["red"], ["was 00.png"]]
    (folder / "back.png").write_bytes(original)
    assert exported(client) == {"00.png": "red", "back.png": "was 00.png"}


def test_a_swap_during_captioning_gives_each_picture_its_own_caption(start, folder, captioner, monkeypatch):
    results, reached, go = Captioner.results, threading.Event(), threading.Event()

    def held(self, items, options):
        if options.embedding:
            reached.set()
            go.wait(60)
        return results(self, items, options)

    monkeypatch.setattr(Captioner, "results", held)
    client = start(folder)
    assert reached.wait(60)
    rename(folder, "00>x 05>00 x>05")
    go.set()
    client.captioned()
    client.get("api/training")  # Another scan, which would move a caption that was stored with the wrong picture.
    expected = [caption.confidence for caption in captioner.caption(sorted(folder.glob("*.png")))]
    assert [item["confidence"] for item in client.find()] == pytest.approx(expected, abs=1e-4)


def test_tiles_are_exported_from_their_own_scene_after_a_swap(start, tmp_path):
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{name}.png")
    check_first(client := start(tmp_path, tile=64), 2)
    assert client.get("api/training/file").ok  # Both scenes are now decoded, and kept.
    rename(tmp_path, "a>x b>a x>b")
    archive = ZipFile(io.BytesIO(client.get("api/training/file").content))
    rows = map(json.loads, archive.read("captions.jsonl").splitlines())
    colours = {row["captions"][0]: Image.open(archive.open(row["image"])).getpixel((0, 0)) for row in rows}
    assert colours == {"was a.png": (255, 0, 0), "was b.png": (0, 0, 255)}


@pytest.fixture
def old_review(model, tmp_path):
    """A copy of the images of the stored review in format 1, with that review inside."""
    folder = shutil.copytree(model.parent / "images", tmp_path / "old", copy_function=shutil.copyfile)
    shutil.copyfile(FORMAT_1, folder / "modcap-review.db")
    return folder


def alter(folder, script):
    with closing(sqlite3.connect(folder / "modcap-review.db")) as connection:
        connection.executescript(script)


def test_format_1_checks_that_stayed_with_their_names_return_to_their_pictures(start, old_review):
    rename(old_review, "00009>x 00019>00009 x>00019")
    swapped = "CASE id WHEN 1 THEN 'f3fa02e677d2bc15' WHEN 2 THEN '08682e7e539112f9' ELSE fingerprint END"
    alter(old_review, f"UPDATE files SET fingerprint = {swapped}")  # As a server of that format recorded the swap.
    (client := start(old_review)).captioned()
    assert exported(client) == {"00009.png": "there are on a meadow", "00019.png": "Un café près de l'eau, 水"}
    assert len(client.get(f"api/items/{client.find()[1]['id']}/history").json()) == 2


def test_format_1_keeps_the_checks_of_files_that_changed_or_are_away(serving, old_review, tmp_path):
    (old_review / "00009.png").rename(tmp_path / "away.png")
    Image.new("RGB", (64, 64), "red").save(old_review / "00019.png")
    changed = sample(old_review / "00019.png").fingerprint.removeprefix(SAMPLED)
    alter(old_review, f"UPDATE files SET fingerprint = '{changed}' WHERE id = 2")
    with serving(old_review) as client:
        client.captioned()
        assert exported(client) == {}
        assert [item["earlier"] for item in client.find()] == [["there are on a meadow"], []]
    (tmp_path / "away.png").rename(old_review / "back.png")
    with serving(old_review) as client:
        assert exported(client) == {"back.png": "Un café près de l'eau, 水"}


@pytest.mark.parametrize(("name", "expected"), [("a.tif", {"a.tif": "there are on a meadow"}), ("b.tif", {})])
def test_a_blank_sample_of_format_1_fits_only_the_file_of_its_name_and_time(start, old_review, name, expected):
    (old_review / "00009.png").unlink()
    with_margins(old_review / name, (200, 0, 0))
    stamp, blank, _ = sample(old_review / name)
    blank = blank.removeprefix(SAMPLED)
    alter(
        old_review,
        f"""UPDATE files SET path = CAST('a.tif' AS BLOB), stamp = '{stamp}', fingerprint = '{blank}' WHERE id = 2;
        UPDATE changes SET fingerprint = '{blank}' WHERE item = 2""",
    )
    (client := start(old_review)).captioned()
    assert exported(client) == expected
