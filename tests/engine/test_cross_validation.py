"""--folds and --refit."""

import csv
import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modcap
from modcap.cli import main
from modcap.config.stages import resolve
from modcap.data import features
from modcap.data.annotations.reading import read_annotations
from modcap.engine.compare import compare
from modcap.engine.cross_validation import with_fixed_epochs
from modcap.engine.run_folder import RunFolder
from modcap.engine.runner.config import last_epoch
from modcap.engine.runner.hooks import CheckpointHook
from modcap.engine.tasks.base import Task
from modcap.metrics.intervals import ImageScores

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def read(path):
    return json.loads(path.read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture
def started(monkeypatch):
    """Each task that is built, as its config and the ids of the images that it is given."""
    tasks, construct = [], Task.__init__

    def noting(self, config, splits, compute):
        tasks.append((config, {split: {record.id for record in own} for split, own in splits.items()}))
        construct(self, config, splits, compute)

    monkeypatch.setattr(Task, "__init__", noting)
    return tasks


@pytest.fixture(scope="module")
def neighbours(tmp_path_factory):
    """A config that needs no training."""
    path = tmp_path_factory.mktemp("config") / "neighbours.py"
    backbone = "name='resnet10t', weights=None, image_size=32, options=dict(channels=(8, 8, 8, 16), stem_width=8)"
    path.write_text(
        "task = 'neighbours'\nmetrics = ['BLEU', 'CIDEr']\n"
        "dataset = dict(type='GeneratedScenes', num_images=61, size=64)\n"
        f"model = dict(type='NearestNeighbours', neighbours=1, backbone=dict(type='Timm', {backbone}))"
    )
    return path


def test_every_image_is_predicted_once_and_the_scores_are_those_of_all_together(folded, scenes):
    predictions = read(folded / "predictions.json")
    assert sorted(row["image_id"] for row in predictions) == list(range(61))
    own = [row for fold in (1, 2) for row in read(folded / f"folds/{fold}/predictions.json")]
    assert sorted(map(str, own)) == sorted(map(str, predictions))
    references = {record.id: record.captions for record in (*scenes.train, *scenes.val, *scenes.test)}
    metrics = ["BLEU", "ROUGE_L", "CIDEr"]
    expected = modcap.evaluate({row["image_id"]: row["caption"] for row in own}, references, metrics=metrics)
    assert read(folded / "metrics.json")["test"] == pytest.approx(expected)
    assert modcap.evaluate(folded / "predictions.json", folded / "references.json", metrics=metrics) == pytest.approx(
        expected
    )


def test_a_fold_is_tested_again_by_its_own_folder_only(cli, folded):
    again = json.loads(cli("test", folded / "folds/2", "--json").out)
    assert again == pytest.approx(read(folded / "folds/2/metrics.json")["test"])
    scene = Path(read(folded / "folds/2/run.json")["config"]["init_from"]["backbone"]).parent
    assert read(scene / "split.json") == read(folded / "folds/2/split.json")
    assert "has no one model to test" in cli("test", folded, fails=True).err


def test_no_stage_is_given_its_folds_test_images(tiny, started, tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    options = {"dataset.num_images": 24, "prerequisites.policy.prerequisites.scene.train_cfg.max_epochs": 1}
    options |= {f"{stage}train_cfg.max_epochs": 1 for stage in ("", "prerequisites.policy.", "prerequisites.reward.")}
    run = modcap.train(tiny.with_name("reinforce.py"), options=options, folds=2, work_dir=tmp_path / "run")
    assert [config["task"] for config, _ in started] == ["scene", "caption", "reward", "value", "caption"] * 2
    for number, (_, given) in enumerate(started):
        split = read(run.folder / f"folds/{number // 5 + 1}/split.json")
        assert given == {"train": set(split["train"]), "val": set(split["val"])}
        assert not set(split["test"]) & (given["train"] | given["val"])


def test_a_prerequisite_on_another_dataset_loses_the_test_images(tiny, started, tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    # The larger dataset begins with the same 20 pictures.
    options = {"dataset.num_images": 20, "prerequisites.scene.dataset.num_images": 30, "train_cfg.max_epochs": 1}
    run = modcap.train(tiny, options=options, folds=2, work_dir=tmp_path / "run")
    for fold, (_, given) in enumerate(started[::2], 1):
        tested = set(read(run.folder / f"folds/{fold}/split.json")["test"])
        assert given["train"] == {n for n in range(30) if n % 10 < 8} - tested


def test_groups_words_and_the_stretch_stay_inside_a_fold(cli, neighbours, tmp_path):
    rng, rows = np.random.default_rng(0), [["image", "caption", "site"]]
    for n in range(12):
        site = n % 3
        Image.fromarray(rng.integers(1000 * site + 300, 1000 * site + 400, (16, 16), np.uint16)).save(
            tmp_path / f"{n}.png"
        )
        rows.append([f"{n}.png", f"a field at site{site}", site])
    with (tmp_path / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    run = tmp_path / "run"
    cli("train", neighbours, "--data", tmp_path / "captions.csv", "--group-by", "site", "--folds", 3, "--work-dir", run)
    for fold in (run / "folds").iterdir():
        sites = {split: {int(Path(key).stem) % 3 for key in keys} for split, keys in read(fold / "split.json").items()}
        assert sorted(map(tuple, sites.values())) == [(0,), (1,), (2,)]
        (site,) = sites["train"]
        assert {record.group for record in read_annotations(fold / "references.json")} == set("012") - {str(site)}
        assert "too few groups (1 in val, 1 in test)" in (fold / "report.html").read_text(encoding="utf-8")
        assert [word for word in read(fold / "model/vocabulary.json") if "site" in word] == [f"site{site}"]
        assert [value // 1000 for value in read(fold / "model/config.json")["rendering"]["stretch"]] == [site, site]


def test_folds_and_the_refit_share_a_frozen_backbones_features(neighbours, tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    written, write = [], features.write_features
    monkeypatch.setattr(features, "write_features", lambda files, batch: written.extend(files) or write(files, batch))
    run = modcap.train(neighbours, options={"dataset.num_images": 20}, folds=3, refit=True, work_dir=tmp_path / "run")
    assert len(written) == 20
    assert read(run.model / "config.json")["model"]["memory"][0] == 20


def test_an_interrupted_run_resumes_in_its_fold_and_ends_the_same(cli, tiny, folded, tmp_path, monkeypatch):
    save = CheckpointHook._save

    def interrupting(hook, *arguments):
        save(hook, *arguments)
        if hook.path.match("folds/2/*"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointHook, "_save", interrupting)
        modcap.train(tiny, folds=2, work_dir=tmp_path, device="cpu")
    command, before = ["train", tiny, "--work-dir", tmp_path, "--device", "cpu"], contents(tmp_path)
    assert "an unfinished run" in cli(*command, "--folds", 2, fails=True).err
    for other in (["--folds", 3], ["--folds", 2, "--seed", 1], []):
        assert "cannot be resumed" in cli(*command, "--resume", *other, fails=True).err
    assert cli(*command, "--folds", 2, "--refit", "--resume", "--dry-run").out.splitlines()[-6:-1] == [
        "would reuse pcsftr, fold 1",
        "would reuse scene/tune, fold 2",
        "would resume pcsftr, fold 2",
        "would train scene/tune, on all images",
        "would train pcsftr, on all images",
    ]
    assert contents(tmp_path) == before

    assert cli(*command, "--folds", 2, "--resume").err.count("Training pcsftr") == 1
    for name in ("metrics.json", "predictions.json", "folds/2/model/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (folded / name).read_bytes()


def test_a_refit_is_added_later_trains_on_all_and_stops_where_the_folds_did(
    tiny, folded, started, tmp_path, monkeypatch
):
    folder = shutil.copytree(folded, tmp_path / "run")
    for fold in RunFolder(folder).folds():
        best = max(read(fold.history)["val"], key=lambda point: (point["CIDEr"], point["epoch"]))
        assert read(fold.kept_epochs)["pcsftr"] == {"epoch": best["epoch"], "of": 3}
        assert read(fold.kept_epochs)["scene/tune"]["of"] == 2
        fold.kept_epochs.write_text(json.dumps({"pcsftr": {"epoch": 2, "of": 3}, "scene/tune": {"epoch": 1, "of": 2}}))
    before, export = contents(folder), Task.export

    def interrupting(task, target):
        if target.match("refit/model"):
            raise KeyboardInterrupt
        export(task, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Task, "export", interrupting)
        modcap.train(tiny, folds=2, refit=True, resume=True, work_dir=folder)
    run = modcap.train(tiny, folds=2, refit=True, resume=True, work_dir=folder)
    assert run.stages[-2:] == [("scene/tune, on all images", "reuse"), ("pcsftr, on all images", "resume")]
    assert [given["train"] for _, given in started] == [set(range(61))] * 3
    scene = Path(started[-1][0]["init_from"]["backbone"]).parent
    assert [read(own / "history.json")["val"][-1]["epoch"] for own in (scene, folder / "refit")] == [1, 2]
    assert {path: path.read_bytes() for path in before} == before
    assert run.model == folder / "model"
    assert "not its own scores" in (run.model / "README.md").read_text()
    assert len(modcap.Captioner.load(run.model).caption(Image.new("RGB", (64, 64)))) == 1


@pytest.mark.parametrize(
    ("train_cfg", "kept", "expected"),
    [
        ({"max_epochs": 10}, [(9, 10), (2, 10), (3, 10)], 3),
        ({"min_updates": 300}, [(16, 40), (16, 40), (40, 40)], 12),  # 30 epochs, and every sixth is validated.
        ({"max_epochs": 10, "val_interval": 4}, [], 10),
    ],
)
def test_a_refit_stops_at_the_median_share_of_its_schedule(tiny, tmp_path, train_cfg, kept, expected):
    folds = [RunFolder(tmp_path / str(number)) for number in range(len(kept))]
    for fold, (epoch, last) in zip(folds, kept, strict=True):
        fold.folder.mkdir()
        fold.kept_epochs.write_text(json.dumps({"pcsftr": {"epoch": epoch, "of": last}}))
    stage = with_fixed_epochs(resolve(tiny, {"train_cfg": train_cfg}), folds)
    assert last_epoch(stage.config["train_cfg"], updates_per_epoch=10) == expected


def test_a_refit_without_folds_keeps_the_scores_of_the_datasets_own_split(tiny, trained, tmp_path):
    run = modcap.train(tiny, refit=True, work_dir=tmp_path, device="cpu")
    assert run.metrics == read(trained / "metrics.json")
    assert "with 61 train images" in (run.model / "README.md").read_text()
    ((title, (row,)),) = compare([RunFolder(trained), RunFolder(tmp_path)], "test")
    assert (title, row["seeds"]) == ("GeneratedScenes, test split, 6 images", "1")


def test_overwriting_replaces_folds_but_never_a_users_folder_of_that_name(neighbours, folded, tmp_path):
    folder = shutil.copytree(folded, tmp_path / "run")
    run = modcap.train(neighbours, folds=3, overwrite=True, work_dir=folder)
    assert [read(fold / "run.json")["name"] for fold in (folder / "folds").iterdir()] == ["neighbours"] * 3
    assert run.model == folder / "folds/1/model"
    modcap.train(neighbours, overwrite=True, work_dir=folder)
    assert not (folder / "folds").exists()

    (folder / "folds").write_text("mine")
    with pytest.raises(modcap.ModcapError, match="has its own folds"):
        modcap.train(neighbours, folds=2, overwrite=True, work_dir=folder)
    modcap.train(neighbours, overwrite=True, work_dir=folder)
    assert (folder / "folds").read_text() == "mine"


@pytest.mark.parametrize(("folds", "message"), [(1, "from 2"), (0, "from 2"), (40, "61 images cannot make 40 folds")])
def test_a_wrong_number_of_folds_is_refused_before_any_work(cli, tiny, tmp_path, folds, message):
    assert message in cli("train", tiny, "--folds", folds, "--work-dir", tmp_path / "run", fails=True).err
    assert not (tmp_path / "run").exists()


def test_no_fold_tests_what_the_starting_model_has_learned(tiny, trained, scenes, tmp_path):
    run = modcap.train(tiny, folds=2, init_from=trained, options={"train_cfg.max_epochs": 1}, work_dir=tmp_path)
    assert set(read(tmp_path / "split.json")["test"]) == {record.id for record in (*scenes.val, *scenes.test)}
    assert run.notes == []


def test_compare_pools_the_folds_and_says_when_splits_differ(neighbours, folded, trained, tmp_path):
    same, other = (RunFolder(modcap.train(neighbours, folds=k, work_dir=tmp_path / str(k)).folder) for k in (2, 3))
    ((title, (first, second)),) = compare([RunFolder(folded), same], "test")
    assert title == "GeneratedScenes, test split, 61 images, pooled over 2 folds"
    ciders = [100 * read(folder / "metrics.json")["test"]["CIDEr"] for folder in (folded, same.folder)]
    assert (first["CIDEr"], first["CIDEr vs first"]) == (f"{ciders[0]:.1f}", "")

    # The normal interval of the mean difference between the two runs' scores of each image.
    wanted = [[text["raw"] for text in image["sentences"]] for image in read(same.references)["images"]]
    said = ([row["caption"] for row in read(folder / "predictions.json")] for folder in (folded, same.folder))
    before, after = (100 * ImageScores(texts, wanted).cider for texts in said)
    gain, margin = ciders[1] - ciders[0], 1.96 * np.std(after - before) / 61**0.5
    shown = [float(number) for number in re.findall(r"[+-][\d.]+", second["CIDEr vs first"])]
    assert shown[0] == pytest.approx(gain, abs=0.05)
    assert shown[1:] == pytest.approx([gain - margin, gain + margin], abs=0.2 * margin)

    assert "val split, 12 images, pooled" in compare([RunFolder(folded), same], "val")[0].title
    ((title, _),) = compare([same, other], "test")
    assert "2 or 3 folds. The runs' splits differ" in title
    assert ["splits differ" in title for title, _ in compare([same, RunFolder(trained)], "test")] == [True, True]


def test_the_benchmarks_record_and_show_a_row_of_folds(neighbours, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: main(command[3:]))  # It spares a start of Python.
    monkeypatch.chdir(neighbours.parent)
    row = {"label": "One", "train": "neighbours.py --folds 2", "seeds": [0], "splits": ["val", "test"]}
    (tmp_path / "1.json").write_text(json.dumps(row))
    row |= {"label": "Five", "train": row["train"] + " --cfg-options model.neighbours=5", "against": "1"}
    (tmp_path / "2.json").write_text(json.dumps(row))
    for name in ("1.json", "2.json"):
        runpy.run_path(str(BENCHMARKS / "record.py"))["record"](tmp_path / name, tmp_path / "runs")

    table = runpy.run_path(str(BENCHMARKS / "results_page.py"))["table"](tmp_path)
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    one, five = (dict(zip(header, cells, strict=True)) for cells in rows)
    (run,) = (tmp_path / "runs").glob("*=5*")
    by_fold = sorted(100 * read(fold / "metrics.json")["test"]["CIDEr"] for fold in (run / "folds").iterdir())
    assert float(five["CIDEr test"]) == pytest.approx(100 * read(run / "metrics.json")["test"]["CIDEr"], abs=0.06)
    assert [float(end) for end in five["CIDEr by fold"].split(" to ")] == pytest.approx(by_fold, abs=0.06)
    gain = float(five["CIDEr gain test, 95 %"].split()[0])
    assert gain == pytest.approx(float(five["CIDEr test"]) - float(one["CIDEr test"]), abs=0.2)
