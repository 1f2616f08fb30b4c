import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from modcap.data.audit import read_splits
from modcap.data.datasets.custom import Custom
from modcap.data.records import Record
from modcap.data.splits import with_splits
from modcap.errors import DataError


def test_names_may_lack_their_extension_folder_or_case(tmp_path):
    for name in ("a.PNG", "deep/b.tif", "v1.2.jpg", "x/c.png", "y/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a.csv").write_text("image,caption\nA,w\nC:\\old\\deep\\b.tif,w\nv1.2,w\ny/c,w\n")
    found = [record.image.relative_to(tmp_path).as_posix() for record in Custom(str(tmp_path / "a.csv")).located()]
    assert found == ["a.PNG", "deep/b.tif", "v1.2.jpg", "y/c.png"]
    (tmp_path / "a.csv").write_text("image,caption\nc,w\n")
    with pytest.raises(DataError, match=r"could be .*x/c.png, .*y/c.png"):
        Custom(str(tmp_path / "a.csv")).located()


@given(st.lists(st.integers(2, 9), min_size=3, max_size=30), st.integers(0, 9))
def test_a_made_split_keeps_groups_whole_in_any_row_order(sizes, seed):
    records = [Record(f"{g}-{n}", Path("none"), (), group=str(g)) for g, size in enumerate(sizes) for n in range(size)]
    split = with_splits(records, seed)
    assert {record.split for record in split} == {"train", "val", "test"}
    assert len({(record.group, record.split) for record in split}) == len(sizes)
    assert with_splits(records[::-1], seed) == split[::-1]


def test_validation_is_taken_from_training_and_never_from_test():
    records = [Record(n, Path("none"), (), "train" if n < 50 else "test") for n in range(60)]
    assert Counter(record.split for record in with_splits(records, 0)) == {"train": 45, "val": 5, "test": 10}


def test_every_problem_is_reported_together(tmp_path, write_raster):
    for name in ("a", "b", "c", "d"):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:45])
    write_raster(tmp_path / "five.tif", np.ones((5, 8, 8), np.uint16))
    rows = ["a.png,x,train", "a.png,x,test", "b.png,...,val", "c.png,,train", "d.png,x,tarin"]
    rows += ["cut.png,x,train", "gone.png,x,train", "five.tif,x,train"]
    (tmp_path / "a.csv").write_text("\n".join(["image,caption,split", *rows]))
    with pytest.raises(DataError) as error:
        read_splits(Custom(str(tmp_path / "a.csv")), decode=True)
    expected = ["two splits: a.png", "no word: b.png", "d.png (tarin)", "5 bands in five.tif"]
    for part in [*expected, f"unreadable images: {tmp_path}/cut.png", f"not found: {tmp_path}/gone.png"]:
        assert part in str(error.value)


def test_inspect_counts_and_finds_leaks(cli, scenes, tmp_path):
    for name, record in zip("abc", (scenes.train[0], scenes.train[0], scenes.train[1]), strict=True):
        shutil.copy(record.image, tmp_path / f"{name}.png")
    (tmp_path / "a.csv").write_text("image,caption,split\na,A boat.,train\nb,a boat,test\nb,Two red boats,test\nc,,val")
    audit = json.loads(cli("inspect", tmp_path / "a.csv", "--json").out)
    assert [audit[key] for key in ("images", "captions", "vocabulary", "repeated_captions")] == [3, 3, 5, 1]
    assert audit["splits"] == {"train": 1, "test": 1, "val": 1}
    assert audit["share_found_in_training"] == {"test": 0.5}
    assert audit["duplicate_images_across_splits"] == [[str(tmp_path / "a.png"), str(tmp_path / "b.png")]]
    assert audit["problems"] == {"images with no caption": ["c.png"]}
    assert "test 50.0 %" in cli("inspect", tmp_path / "a.csv").out


def write_dataset(folder, rows, present):
    for shade, name in enumerate(present):
        Image.new("L", (8, 8), shade).save(folder / f"{name}.png")
    (folder / "a.csv").write_text("\n".join(["image,caption,site", *rows]))
    return str(folder / "a.csv")


def used(dataset):
    return sorted(record.image.stem for records in read_splits(dataset).values() for record in records)


def test_a_half_filled_table_gives_its_filled_rows(tmp_path, capsys):
    rows = [*(f"{name}.png,a boat,{name}" for name in "abcde"), "f.png,,", "gone.png, ,", ",,x"]
    assert used(Custom(write_dataset(tmp_path, rows, "abcdef"), columns={"group": "site"})) == [*"abcde"]
    assert "Left out 2 of 7 images, with no caption: f.png, gone.png" in capsys.readouterr().err


def test_missing_images_stop_a_run_unless_they_are_skipped(tmp_path, capsys):
    table = write_dataset(tmp_path, [f"{name}.png,a boat," for name in "abcdef"], "abcde")
    with pytest.raises(DataError, match="--skip-missing"):
        used(Custom(table))
    assert used(Custom(table, skip_missing=True)) == [*"abcde"]
    assert "Left out 1 of 6 images, with no file: f.png" in capsys.readouterr().err
    with pytest.raises(DataError, match=r"no file for any of its 6 images.*--images"):
        used(Custom(table, str(tmp_path / "elsewhere"), skip_missing=True))


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    (tmp_path / "x").mkdir()
    table = write_dataset(tmp_path, ["x/1.png,a boat,", "y/1.png,a roof,"], ["x/1"])
    assert [record.image for record in Custom(table).located()] == [tmp_path / "x/1.png", tmp_path / "y/1.png"]


@pytest.mark.parametrize(
    ("names", "files", "images"),
    [
        (["2023/1.png", "2023/3.png"], ["2023/1.png", "2024/3.png"], "."),
        (["2023/1.png", "2023/3.png"], ["2023/1.png", "3.png"], "."),
        (["2024/1.png", "2023/3.png"], ["2024/1.png", "2024/3.png"], "2024"),
        (["1.png", "3.png"], ["1.png", "3.jpg"], "."),
    ],
)
def test_a_namesake_with_no_captions_of_its_own_is_another_image_too(tmp_path, names, files, images):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    table = write_dataset(tmp_path, [f"{name},a boat," for name in names], [])
    there, missing = Custom(table, str(tmp_path / images)).located()
    assert (there.image, missing.image.exists()) == (tmp_path / files[0], False)


@pytest.mark.parametrize("named", ["", "metadata.jsonl"])
def test_inspect_checks_the_images_of_an_image_folder(cli, tmp_path, named):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "a boat"}')
    audit = json.loads(cli("inspect", tmp_path / named, "--json").out)
    assert audit["problems"] == {"images not found": [str(tmp_path / "a.png")]}


def test_a_name_with_no_extension_means_the_usual_kind_of_file(tmp_path):
    for name in ("a.psd", "a.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "a.csv").write_text("image,caption\na,a boat")
    assert Custom(str(tmp_path / "a.csv")).located()[0].image.name == "a.jpg"
