import csv
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from modcap import Captioner
from modcap.config.stages import resolve
from modcap.data.images.picture import Picture


def read(path):
    return json.loads(path.read_bytes())


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_spreadsheet_with_no_split_or_scenes(cli, tiny, scenes, tmp_path):
    rows = [("file", "text", "site"), *((r.image.stem, f"два {r.scene}", r.id // 5) for r in scenes.train)]
    table = write_table(tmp_path / "a.csv", rows[:-10])
    result = cli("train", tiny, "--work-dir", tmp_path, "--data", table, "--images", scenes.root, "--group-by", "site")
    assert "no scene labels" in result.err
    sites = [{int(name) // 5 for name in names} for names in read(tmp_path / "split.json").values()]
    assert sum(map(len, sites)) == len(set.union(*sites))
    assert Captioner.load(tmp_path).caption(scenes.val[0].image)[0].text.startswith("два")
    assert json.loads(
        cli("evaluate", tmp_path / "predictions.json", tmp_path / "references.json", "--metrics", "CIDEr", "--json").out
    )["CIDEr"] == pytest.approx(read(tmp_path / "metrics.json")["test"]["CIDEr"])

    write_table(table, rows)
    cli("test", tmp_path, "--output", tmp_path / "again.json")
    assert read(tmp_path / "again.json") == read(tmp_path / "predictions.json"), "new rows must not change the split"


def test_bands_and_a_fitted_stretch_travel_with_the_model(cli, tiny, scenes, tmp_path, write_raster):
    for record in scenes.train:
        bands = np.asarray(Image.open(record.image)).transpose(2, 0, 1)[[0, 2, 1, 0]] * np.uint16(12)
        write_raster(tmp_path / f"{record.id}.tif", bands)
    rows = [("image", "caption", "class"), *((f"{r.id}.tif", r.captions[0], r.scene) for r in scenes.train)]
    command = ["train", tiny, "--work-dir", tmp_path / "run", "--data", write_table(tmp_path / "a.csv", rows)]
    assert "--bands" in cli(*command, fails=True).err
    assert "Training scene/tune" in cli(*command, "--bands", "4,3,2").err
    rendering = read(tmp_path / "run/model/config.json")["rendering"]
    assert rendering["bands"] == [4, 3, 2]
    assert 0 < rendering["stretch"][0] < 1000 < rendering["stretch"][1] < 3060
    for entry in read(tmp_path / "run/predictions.json"):
        assert Captioner.load(tmp_path / "run").caption(tmp_path / entry["image_id"])[0].text == entry["caption"]


def test_fine_tuning_keeps_the_old_words_and_their_weights(cli, trained, scenes, tmp_path):
    table = write_table(tmp_path / "a.csv", [("image", "caption"), *((r.image, "a zeppelin") for r in scenes.train)])
    options = ["train_cfg.max_epochs=1", "optim_wrapper.optimizer.lr=0", "metrics=CIDEr"]
    cli(
        "train",
        "pcsftr/custom",
        "--work-dir",
        tmp_path,
        "--data",
        table,
        "--init-from",
        trained / "model",
        "--cfg-options",
        *options,
    )
    old_words = read(trained / "model/vocabulary.json")
    assert read(tmp_path / "model/vocabulary.json") == [*old_words, "zeppelin"]
    old, new = (safetensors.torch.load_file(run / "model/model.safetensors") for run in (trained, tmp_path))
    for name in ("decoder.embedding.weight", "decoder.classifier.weight", "decoder.classifier.bias"):
        assert torch.equal(new[name][:-1], old[name])


def test_fine_tuning_an_rl_config_starts_with_its_policy(trained):
    stage = resolve("a2c/custom", {"init_from": {"model": str(trained)}})
    assert stage.config["init_from"]["model"].config["init_from"] == {"model": str(trained)}


@pytest.mark.parametrize("neighbours", [1, 49])
def test_the_baseline_recites_its_neighbours_consensus(cli, tiny, scenes, tmp_path, neighbours):
    def caption(record):
        return "a green field" if record.id % 3 else f"picture number {record.id}"

    rows = [(r.image, caption(r), r.split) for r in (*scenes.train, *scenes.val)]
    table = write_table(tmp_path / "a.csv", [("image", "caption", "split"), *rows])
    backbone = resolve(str(tiny), {}).config["model"]["backbone"]
    options = [f"model.backbone={backbone}", f"model.neighbours={neighbours}", "metrics=CIDEr"]
    cli("train", "baseline/neighbours", "--work-dir", tmp_path, "--data", table, "--cfg-options", *options)
    captions = Captioner.load(tmp_path).caption(Picture(r.image).rgb for r in scenes.train[:4])
    said = [result.text for result in captions]
    # Those that say "a green field" agree wholly on its three orders of n-grams, and the rest not at all.
    agreeing = sum(caption(record) == "a green field" for record in scenes.train) - 1
    expected = 0 if neighbours == 1 else 3 / 4 * agreeing / 48
    assert [result.confidence for result in captions] == pytest.approx([expected] * 4, abs=1e-3)
    assert said == ([caption(r) for r in scenes.train[:4]] if neighbours == 1 else ["a green field"] * 4)


def test_rows_with_no_caption_or_no_file_are_left_out(cli, tiny, scenes, tmp_path):
    rows = [
        ("image", "caption"),
        *((r.image, "a boat") for r in scenes.val),
        (scenes.test[0].image, ""),
        ("x.png", "a"),
    ]
    command = ["train", tiny, "--work-dir", tmp_path, "--data", write_table(tmp_path / "a.csv", rows)]
    assert "--skip-missing" in cli(*command, fails=True).err
    log = cli(*command, "--skip-missing").err
    assert "Left out 1 of 8 images, with no caption" in log
    assert "Left out 1 of 7 images, with no file" in log
    assert sum(map(len, read(tmp_path / "split.json").values())) == len(scenes.val)


def test_a_damaged_input_of_the_test_split_is_found_before_training(cli, tiny, scenes, tmp_path):
    (tmp_path / "regions").mkdir()
    for record in (*scenes.train, *scenes.val, *scenes.test):
        features = np.full((2, 4), np.nan if record is scenes.test[-1] else 1.0)
        np.savez(tmp_path / "regions" / f"{record.image.stem}.npz", features=features)
    regions = dict(type="PrecomputedRegions", path=str(tmp_path / "regions"), dim=4)
    options = [f"model.regions={regions}", "init_from.backbone=None"]
    log = cli("train", tiny, "--work-dir", tmp_path / "run", "--cfg-options", *options, fails=True).err
    assert "is damaged" in log
    assert "epoch" not in log


def test_captions_come_back_as_they_were_written_and_strange_images_are_flagged(cli, tiny, scenes, tmp_path):
    rows = [("image", "caption"), *((r.image, "Nile (Egypt), 2019.") for r in scenes.train)]
    options = ["--cfg-options", "vocabulary.type=Subwords", "init_from.backbone=None"]
    log = cli("train", tiny, "--work-dir", tmp_path, "--data", write_table(tmp_path / "a.csv", rows), *options).err
    assert "the val split has only 4 images" in log
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    images = [*(record.image for record in scenes.test), tmp_path / "black.png"]
    log = cli("caption", tmp_path, *images, "--confidence", "--output", tmp_path / "out.json").err
    assert {row["caption"] for row in read(tmp_path / "out.json")} == {"Nile (Egypt), 2019."}
    *like, black = (row["unfamiliar"] for row in read(tmp_path / "out.json"))
    assert black is True
    assert sum(like) <= 1
    assert "is unlike the model's training images" in log


@pytest.mark.parametrize("lone", ["val", "test"])
def test_a_split_of_one_image_is_refused_before_the_captioner_trains(cli, tiny, scenes, tmp_path, lone):
    splits = ["val", "test", "test" if lone == "val" else "val", *["train"] * 8]
    rows = [(r.image, r.captions[0], split) for r, split in zip(scenes.train, splits, strict=False)]
    table = write_table(tmp_path / "a.csv", [("image", "caption", "split"), *rows])
    printed = cli("train", tiny, "--work-dir", tmp_path / "run", "--data", table, fails=True).err
    assert f"the {lone} split has one image" in printed
    assert "epoch" not in printed


@pytest.mark.parametrize("search", ["{type: BeamSearch}", "{type: Consensus, candidates: 2, max_length: None}"])
def test_a_long_caption_that_was_learned_comes_back_whole(cli, tiny, scenes, tmp_path, search):
    caption = " ".join(f"word{number}" for number in range(45))
    table = write_table(tmp_path / "a.csv", [("image", "caption"), *((r.image, caption) for r in scenes.train)])
    options = [f"search={search}", "init_from.backbone=None", "train_cfg.max_epochs=8", "train_cfg.val_interval=8"]
    cli("train", tiny, "--work-dir", tmp_path, "--data", table, "--cfg-options", *options)
    assert Captioner.load(tmp_path).caption(scenes.val[0].image)[0].text == caption


@pytest.mark.parametrize(
    "recipe", ["best/custom", "pcsftr/custom", "vlm/custom", "a2c/custom_xe", "a2c/custom", "a2c/custom_regions"]
)
def test_no_recipe_for_own_data_fixes_a_length(recipe):
    config = resolve(recipe, {}).config
    assert config["search"].get("max_length") is config["loss"].get("max_length") is None
