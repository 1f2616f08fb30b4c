import json
from collections import Counter

import pytest

from modcap.data.generated import COUNTS, GeneratedScenes, facts
from modcap.data.records import read_splits
from modcap.data.remote_sensing import UCM
from modcap.errors import DataError
from modcap.files import content_digest


def write_ucm(root, images):
    sentences = [{"raw": "A farm .", "tokens": ["a", "form"]}]
    entries = [
        {"imgid": number - 1, "filename": f"{number}.tif", "split": split, "sentences": sentences}
        for number, split in ((100, "train"), (101, "val"), (2100, "test"))
    ]
    (root / "dataset.json").write_text(json.dumps({"images": entries}))
    for image in images:
        (root / image).parent.mkdir(parents=True, exist_ok=True)
        (root / image).touch()


@pytest.mark.parametrize(
    "images",
    [
        ["imgs/100.tif", "imgs/101.tif", "imgs/2100.tif"],
        [
            f"UCMerced_LandUse/Images/{name[:-2]}/{name}.tif"
            for name in ("agricultural99", "airplane00", "tenniscourt99")
        ],
    ],
)
def test_ucm_in_either_layout(tmp_path, images):
    write_ucm(tmp_path, images)
    dataset = UCM(str(tmp_path))
    assert all(download.destination.exists() for download in dataset.downloads())
    records = dataset.read()
    assert [record.image for record in records] == [tmp_path / image for image in images]
    assert [record.scene for record in records] == ["agricultural", "airplane", "tenniscourt"]
    assert records[0].captions == ("A farm .",)


def test_missing_images_are_named_together(tmp_path):
    write_ucm(tmp_path, ["imgs/100.tif"])
    with pytest.raises(DataError, match=r"not found: .*101.tif, .*2100.tif"):
        read_splits(UCM(str(tmp_path)))


def test_real_ucm(real_data):
    splits = read_splits(UCM())
    assert {name: len(records) for name, records in splits.items()} == {"train": 1680, "val": 210, "test": 210}
    assert Counter(record.scene for record in splits["test"]) == dict.fromkeys(UCM.SCENES, 10)


def test_generated_scenes_depend_on_the_seed_alone(tmp_path, monkeypatch):
    def drawn(cache, seed):
        monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / cache))
        dataset = GeneratedScenes(20, 32, seed)
        dataset.read()
        return content_digest(dataset.root)

    assert drawn("a", 1) == drawn("b", 1) != drawn("a", 2)


def test_generated_captions_are_varied_and_true_of_the_boxes(scenes):
    for record in scenes.train:
        assert len(set(record.captions)) == 5
        assert all({COUNTS[len(record.boxes) - 1], record.boxes[0].label} < facts(text) for text in record.captions)
        assert all(0 < box.left < box.right < 1 and 0 < box.top < box.bottom < 1 for box in record.boxes)
