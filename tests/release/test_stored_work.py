"""Work that the second release left unfinished goes on, and its cross-validated runs open."""

import csv
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "formats" / "v2"
EXPECTED = json.loads((STORED / "project.json").read_text())
JOB = ["caption", "runs/folds/model", "images", "--batch-size", 4, "--confidence", "--output", "job.csv"]


def read(path):
    return json.loads(Path(path).read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "project", tmp_path / "project"))
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    # A journal knows each image by its absolute path and its time, neither of which git keeps.
    for image in Path("images").iterdir():
        os.utime(image, (1_700_000_000, 1_700_000_000))
    with closing(sqlite3.connect(".job.csv.journal")) as journal, journal:
        for (path,) in journal.execute("SELECT path FROM captions").fetchall():
            here = Path(os.fsdecode(path).removeprefix("/project/")).absolute()
            journal.execute("UPDATE captions SET path = ? WHERE path = ?", (os.fsencode(here), path))


def test_an_unfinished_run_goes_on_with_its_own_split(cli):
    split = read("runs/unfinished/split.json")
    log = cli("train", "small.py", "--work-dir", "runs/unfinished", "--resume", "--device", "cpu").err
    assert "Resuming after epoch 2" in log
    assert read("runs/unfinished/split.json") == split
    history = read("runs/unfinished/history.json")
    assert history["val"][0] == EXPECTED["unbroken"]["val"][0]
    assert [point["epoch"] for point in history["train"]] == [p["epoch"] for p in EXPECTED["unbroken"]["train"]]


def test_an_unfinished_cross_validation_ends_as_an_unbroken_one_did(cli):
    first_fold = contents("runs/unfinished_folds/folds/1")
    command = ["train", "grouped.py", "--folds", 2, "--work-dir", "runs/unfinished_folds", "--device", "cpu"]
    assert "Resuming after epoch 2" in cli(*command, "--resume").err
    assert {path: path.read_bytes() for path in first_fold} == first_fold
    assert read("runs/unfinished_folds/split.json") == read("runs/folds/split.json")
    resumed, unbroken = (read(f"runs/{name}/folds/2/history.json")["train"] for name in ("unfinished_folds", "folds"))
    assert [point["loss"] for point in resumed] == pytest.approx([point["loss"] for point in unbroken], abs=1e-2)


def test_a_cross_validated_run_is_compared_tested_and_left_as_it_is(cli):
    before = contents("runs/folds")
    table = cli("compare", "runs/folds", "--format", "markdown").out
    assert f"| {100 * read('runs/folds/metrics.json')['test']['CIDEr']:.1f} |" in table
    scores = json.loads(cli("test", "runs/folds/folds/2", "--json", "--device", "cpu").out)
    assert scores == pytest.approx(read("runs/folds/folds/2/metrics.json")["test"])
    again = cli("train", "grouped.py", "--folds", 2, "--refit", "--work-dir", "runs/folds", "--resume")
    assert "Training" not in again.err
    assert {path: path.read_bytes() for path in before} == before


def test_an_unfinished_job_ends_as_an_unbroken_one_did(cli):
    assert "did not finish" in cli(*JOB, fails=True).err
    assert "12 images are captioned already" in cli(*JOB, "--resume", "--device", "cpu").err
    with Path("job.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [[row["image"], row["caption"], float(row["confidence"])] for row in csv.DictReader(file)]
    assert rows == [[image, text, pytest.approx(confidence, abs=2e-3)] for image, text, confidence in EXPECTED["job"]]


def test_an_unfinished_run_of_format_2_goes_on_from_its_checkpoint(cli):
    stored = STORED.with_name("run2")
    run, unbroken = shutil.copytree(stored / "unfinished", Path("runs/format2")), read(stored / "unbroken.json")
    log = cli("train", "small.py", "--seed", 1, "--work-dir", run, "--resume", "--device", "cpu").err
    assert "Resuming after epoch 2" in log
    history = read(run / "history.json")
    assert history["val"][0] == unbroken["first_validation"]
    # Its scene stage is not in the cache and is trained again, which ends a little otherwise on another machine.
    losses = [point["loss"] for point in history["train"]]
    assert len(losses) == len(unbroken["losses"])
    assert losses[:16] == unbroken["losses"][:16]
    assert losses[16] < losses[0] - 1
