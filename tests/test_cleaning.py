"""The cache holds no needless copy, is cleaned without harm, and stops no work that does not need it."""

import shutil
from pathlib import Path

import pytest

import modcap
from modcap.engine.runner.hooks import ReseedHook
from modcap.inference.backends.model import ModelBackend
from modcap.inference.journal import Journal, JournalNotWrittenError


@pytest.fixture(autouse=True)
def cache(scenes, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    shutil.copytree(scenes.root / "test", "photos")
    return tmp_path / "cache"


def entries(cache, kind):
    return sorted(path.name.rpartition("-")[0] for path in cache.glob(f"{kind}/[!.]*"))


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_finished_model_is_copied_only_when_another_config_starts_from_it(tiny, cache):
    first = modcap.train(tiny, work_dir="first")
    assert entries(cache, "stages") == ["scene"]
    Path("next.py").write_text(
        f"_base_ = [{str(tiny)!r}]\nprerequisites = dict(first=dict(config={str(tiny)!r}))\n"
        "init_from = dict(model='@first', backbone=None)\ntrain_cfg = dict(max_epochs=1)"
    )
    assert modcap.train("next.py").stages == [("pcsftr", "reuse"), ("next", "train")]
    (copy,) = cache.glob("stages/caption-*/model/model.safetensors")
    assert copy.read_bytes() == (first.model / "model.safetensors").read_bytes()

    modcap.cache(clean=True)
    (first.model / "model.safetensors").write_text("another model")
    assert ("pcsftr", "train") in modcap.train("next.py", work_dir="again", dry_run=True).stages


def test_cleaning_spares_what_an_unfinished_run_needs_and_what_is_not_modcaps(cli, tiny, cache, monkeypatch):
    modcap.train(tiny, work_dir="finished", options={"prerequisites.scene.train_cfg.max_epochs": 1})
    with monkeypatch.context() as patch:
        patch.setattr("modcap.engine.tasks.caption.CaptionerTask.after_training", interrupt)
        cli("train", tiny, "--work-dir", "elsewhere", fails=True)
    (cache / "features" / "notes.txt").write_text("mine")
    assert str(Path("elsewhere").resolve()) in cli("cache").out
    assert entries(cache, "stages") == ["scene", "scene"]

    report = modcap.cache(clean=True)
    assert min(report.unneeded["stages"], report.unneeded["features"], report.needed["scenes"]) > 0
    log = cli("train", tiny, "--work-dir", "elsewhere", "--resume").err
    assert ("Reusing scene/tune" in log, "Extracting" in log) == (True, False)

    cli("cache", "--clean")
    assert [path.name for path in cache.glob("[fs]*/*")] == ["notes.txt"]
    cli("test", "finished")


def test_cleaning_spares_a_run_that_is_in_progress(tiny, monkeypatch):
    reports = []
    monkeypatch.setattr(ReseedHook, "before_train_epoch", lambda *_: reports.append(modcap.cache(clean=True)))
    modcap.train(tiny, work_dir="run")
    assert [report.unneeded["stages"] + report.unneeded["features"] for report in reports] == [0] * 5


def test_cleaning_spares_the_prerequisites_of_a_run_that_was_moved(cli, tiny, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("modcap.engine.tasks.caption.CaptionerTask.after_training", interrupt)
        cli("train", tiny, "--work-dir", "runs/first", fails=True)
    Path("runs/first").rename("runs/moved")
    modcap.cache(clean=True)
    assert entries(cache, "stages") == ["scene"]


def test_cleaning_spares_an_unfinished_jobs_journal(cli, trained, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelBackend, "_caption", interrupt)
        cli("caption", trained, "photos", "--sidecar", fails=True)
    cli("cache", "--clean")
    assert len(list(cache.glob("jobs/*.journal"))) == 1
    cli("caption", trained, "photos", "--sidecar", "--resume")
    cli("cache", "--clean")
    assert not list(cache.glob("jobs/*"))


def test_a_cache_that_cannot_be_written_stops_only_what_needs_it(cli, tiny, trained, scenes, cache):
    cache.write_text("Nothing can be made inside a file, not even by root.")
    cli("caption", trained, "photos", "--sidecar", "--show-attention", "figures")
    assert len(list(Path("photos").glob("*.txt"))) == 6
    assert "problems: none" in cli("inspect", "photos").out
    train = ["train", tiny, "--data", scenes.root / "dataset.json", "--cfg-options", "init_from.backbone=None"]
    cli(*train, "model.train_backbone=True", "--work-dir", "live")
    assert "Point MODCAP_CACHE at another folder" in cli(*train, "--work-dir", "frozen", fails=True).err


def test_a_cache_that_fills_up_during_a_job_costs_no_sidecar(cli, trained, monkeypatch):
    add = Journal.add

    def filling(journal, captions):
        if journal.path:
            raise JournalNotWrittenError(journal.path, "database or disk is full")
        add(journal, captions)

    monkeypatch.setattr(Journal, "add", filling)
    assert "Wrote 6 sidecars" in cli("caption", trained, "photos", "--sidecar", "--batch-size", 2).err
