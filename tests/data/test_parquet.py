import io
import json
import sys

import pytest
from PIL import Image

import modcap
from modcap.data.annotations.reading import read_annotations
from modcap.errors import ConfigError, DataError

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(file, "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))

    def write(name="a.parquet", metadata=None, **columns):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.table(columns, metadata=metadata), tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize("image", ["x/a.png", {"bytes": None, "path": "x/a.png"}])
def test_images_by_path(write, tmp_path, image):
    (record,) = read_annotations(write(image=[image], captions=[["A boat", None, "A ship"]], geometry=[b"\x01"]))
    assert record[:3] == ("x/a.png", tmp_path / "x/a.png", ("A boat", "A ship"))


@pytest.mark.parametrize("paths", [("a.png", "b.png"), (None, None), ("a.png", "a.png"), ("../../../a.png", "..")])
def test_embedded_images_keep_their_own_captions_whatever_their_names(write, tmp_path, paths):
    red, blue = ({"bytes": content, "path": path} for content, path in zip((RED, BLUE), paths, strict=True))
    records = read_annotations(write(image=[red, blue, red], text=["Red", "Blue", "Crimson"]))
    assert [(r.image.read_bytes(), r.captions) for r in records] == [(RED, ("Red", "Crimson")), (BLUE, ("Blue",))]
    assert records[0].id != records[1].id
    assert {(r.image.parent.parent, r.image.suffix) for r in records} == {(tmp_path / "cache/embedded", ".png")}


def test_the_bytes_win_over_a_column_of_file_names_and_classes_have_their_names(write):
    features = {"label": {"names": ["Farm", "Port"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (record,) = read_annotations(
        write(metadata=metadata, mask=[BLUE], image=[RED], filename=["a.png"], text=["Red"], label=[1])
    )
    assert (record.id, record.image.read_bytes(), record.scene) == ("a.png", RED, "port")


@pytest.mark.parametrize("layout", ["set/data/{}-0000{}-of-00002.parquet", "set/{}/000{}.parquet"])
def test_a_folder_of_shards_takes_its_splits_from_their_names(write, tmp_path, layout):
    for split, number, image, text in (
        ("train", 0, RED, "Red"),
        ("train", 1, RED, "Ruby"),
        ("validation", 0, BLUE, "Blue"),
    ):
        write(layout.format(split, number), image=[{"bytes": image, "path": "1.png"}], text=[text])
    assert [record[2:4] for record in read_annotations(tmp_path / "set")] == [
        (("Red", "Ruby"), "train"),
        (("Blue",), "val"),
    ]


def test_scoring_unpacks_no_image(write, tmp_path):
    table = write(image=[RED, BLUE], text=["a red roof", "a boat"], prediction=["a red roof", "sky"])
    assert modcap.evaluate(table, metrics=["ROUGE_L"]) == {"ROUGE_L": 0.5}
    other = write("b.parquet", image=[BLUE, RED], text=["a boat", "a red roof"])
    assert modcap.evaluate(table, other, metrics=["ROUGE_L"]) == {"ROUGE_L": 0.5}
    assert not (tmp_path / "cache").exists()


def test_a_file_that_was_cut_short_is_named(write):
    table = write(image=["a.png"], text=["A boat"])
    table.write_bytes(table.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"a\.parquet is damaged"):
        read_annotations(table)


def test_without_pyarrow_the_extra_is_named(write, monkeypatch):
    table = write(image=["a.png"], text=["A boat"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[parquet\]"):
        read_annotations(table)


def test_a_chat_row_takes_its_image_from_a_list_of_embedded_ones(write):
    chat = [{"role": "user", "content": "Describe it."}, {"role": "assistant", "content": "Red"}]
    (record,) = read_annotations(write(messages=[chat], images=[[{"bytes": RED, "path": None}]]))
    assert (record.image.read_bytes(), record.captions) == (RED, ("Red",))
