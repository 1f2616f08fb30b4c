"""Scores are never flattered in silence, and a run's files do not give away the machine or the data."""

import csv
import json
import shutil
import zlib
from pathlib import Path

import pytest

import modcap

STORED_MODEL = Path(__file__).parents[1] / "formats" / "v1" / "pcsftr"
QUICK = ["--cfg-options", "train_cfg.max_epochs=1", "init_from.backbone=None"]


@pytest.fixture(autouse=True)
def names(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes.root / "train", "photos")
    return sorted(f"photos/{path.name}" for path in Path("photos").iterdir())


def read(path):
    return json.loads(Path(path).read_bytes())


def table(rows, *columns, name="secret_client.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption", *columns), *rows])
    return name


def describe(names):
    """Write a description into each image, as ``--embed`` does."""
    text = b"tEXtDescription\0a boat"
    chunk = (len(text) - 4).to_bytes(4) + text + zlib.crc32(text).to_bytes(4)
    for path in map(Path, names):
        png = path.read_bytes()
        path.write_bytes(png[:-12] + chunk + png[-12:])


def own_splits(names):
    return [(name, f"boat {n % 3}", "test" if n < 4 else "val" if n < 8 else "train") for n, name in enumerate(names)]


def test_copies_are_listed_and_end_up_in_one_split(cli, tiny, names):
    copies = [shutil.copy(name, name.replace(".png", " (1).png")) for name in names[:10]]
    describe(copies[:5])
    data = table([(name, "a boat") for name in names[:10] + copies])
    assert len(json.loads(cli("inspect", data, "--json").out)["duplicate_images"]) == 10
    assert "flatters" not in cli("train", tiny, "--data", data, "--work-dir", "run", *QUICK).out
    for own in read("run/split.json").values():
        assert len(own) == 2 * len({name.replace(" (1)", "") for name in own})


def test_copies_in_a_files_own_splits_are_kept_and_counted_beside_every_score(cli, tiny, names):
    rows = [
        *own_splits(names),
        *((shutil.copy(name, f"{n}.png"), "a boat", "train") for n, name in enumerate(names[:3])),
    ]
    note = "The training split has copies of 3 of the 4 test images"
    assert note in cli("train", tiny, "--data", table(rows, "split"), "--work-dir", "run", *QUICK).out
    assert read("run/split.json")["test"] == names[:4]
    for text in (cli("test", "run").out, cli("compare", "run", "--format", "markdown").out):
        assert note in text
    for file in ("run/report.html", "run/model/README.md"):
        assert note in Path(file).read_text()


def test_own_splits_that_divide_a_group_are_refused_unless_folds_replace_them(cli, tiny, names):
    rows = [(*row, f"site{(n + 1) // 4}") for n, row in enumerate(own_splits(names))]
    command = ["train", tiny, "--data", table(rows, "split", "site"), "--group-by", "site", "--dry-run"]
    assert "site1 (val, test)" in cli(*command, fails=True).err
    cli(*command, "--folds", 3)


def test_fine_tuning_on_a_grown_table_tests_nothing_that_any_earlier_model_has_learned(cli, tiny, names):
    learned = set()
    for step, count in enumerate((20, 35, 49)):
        data = table([(name, "a boat") for name in names[:count]])
        start = ["--init-from", f"run{step - 1}"] if step else []
        printed = cli("train", tiny, "--data", data, "--work-dir", f"run{step}", *start, *QUICK, f"dataset.seed={step}")
        split = read(f"run{step}/split.json")
        assert learned.isdisjoint(split["val"] + split["test"])
        assert ("stay in the training split" in printed.err, "starting model" in printed.out) == (bool(step), False)
        learned |= set(split["train"])


def test_the_overlap_with_a_starting_model_is_given_or_called_unknown(cli, tiny, trained, names):
    describe(names[:6])
    command = ["train", tiny, "--data", table(own_splits(names), "split"), *QUICK, "--init-from"]
    printed = cli(*command, trained, "--work-dir", "known").out
    assert "The starting model was trained on 4 of the 4 val images and 4 of the 4 test images" in printed
    assert "It is unknown whether" in cli(*command, STORED_MODEL, "--work-dir", "unknown").out
    assert "It is unknown whether" in cli(*command, "unknown", "--work-dir", "later").out


@pytest.mark.parametrize("flags", [[], ["--refit"]])
@pytest.mark.parametrize("change", ["caption", "image", "row"])
def test_a_finished_run_does_not_give_its_old_scores_for_another_test_split(cli, tiny, names, change, flags):
    rows = own_splits(names[:-1])
    command = ["train", tiny, "--data", table(rows, "split"), "--work-dir", "run", *flags, *QUICK, "--resume"]
    assert cli(*command).out == cli(*command).out
    if change == "image":
        shutil.copy(names[-1], names[0])
    else:
        table([(names[0 if change == "caption" else -1], "a plane", "test"), *rows], "split")
    assert "have changed since it was scored" in cli(*command, fails=True).err


def test_what_is_shared_of_a_run_names_no_file_of_this_machine(tiny, trained, names, tmp_path):
    data = table([(name, "a boat") for name in names])
    run = modcap.train(tiny, data=data, images=".", init_from=trained, options={"train_cfg.max_epochs": 1})
    for file in (run.folder / "report.html", *run.model.iterdir()):
        for secret in ("secret_client", str(tmp_path.parent)):
            assert secret.encode() not in file.read_bytes(), file
    assert "Every training caption" not in (run.model / "README.md").read_text()


def test_a_neighbours_models_card_says_that_it_holds_the_captions(cli, names):
    backbone = "model.backbone={type: Timm, name: resnet10t, weights: None, image_size: 32}"
    data = table([(name, "a boat") for name in names])
    cli("train", "baseline/neighbours", "--data", data, "--work-dir", "run", "--cfg-options", backbone, "metrics=CIDEr")
    assert "Every training caption, word for word" in Path("run/model/README.md").read_text()
