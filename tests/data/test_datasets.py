import json
from collections import Counter

import pytest

from modcap.data.audit import caption_problems, read_splits
from modcap.data.datasets.generated import COUNTS, GeneratedScenes, facts
from modcap.data.datasets.photographs import COCO, Flickr8k, Flickr30k
from modcap.data.datasets.remote_sensing import NWPU, RSICD, UCM, Sydney
from modcap.errors import DataError
from modcap.utils.files import content_digest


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


def test_ucm_split_at_random(real_data):
    own, first, again, second = ([r.split for r in UCM(split_seed=seed).read()] for seed in (None, 0, 0, 1))
    assert Counter(first) == {"train": 1680, "val": 210, "test": 210}
    assert own != first == again != second


def test_missing_images_are_named_together(tmp_path):
    write_ucm(tmp_path, ["imgs/100.tif"])
    with pytest.raises(DataError, match=r"not found: .*101.tif; .*2100.tif"):
        read_splits(UCM(str(tmp_path)))


def test_real_ucm(real_data):
    splits = read_splits(UCM())
    assert {name: len(records) for name, records in splits.items()} == {"train": 1680, "val": 210, "test": 210}
    assert Counter(record.scene for record in UCM().read()) == dict.fromkeys(UCM.SCENES, 100)
    assert all("tennis" in r.captions[0] for r in splits["test"] if r.scene == "tenniscourt")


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


def sizes(dataset):
    assert all(download.destination.exists() for download in dataset.downloads())
    return {name: len(records) for name, records in read_splits(dataset).items()}


def test_real_flickr8k(real_data):
    assert sizes(Flickr8k()) == {"train": 6000, "val": 1000, "test": 1000}


def test_real_coco_with_no_split_gets_a_seeded_one(real_data):
    first, second = (COCO("coco_sample", "captions.json", "images", seed) for seed in (0, 1))
    assert sizes(first) == {"train": 536, "val": 67, "test": 67}
    assert first.read() == first.read() != second.read()


def test_official_coco_files_without_info(tmp_path):
    for number, split in enumerate(("train", "val")):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.jpg").touch()
        notes = [{"id": n, "image_id": number, "caption": f"Caption {n}\n"} for n in range(2)]
        content = {"images": [{"id": number, "file_name": "a.jpg"}], "annotations": notes}
        (tmp_path / f"{split}.json").write_text(json.dumps(content))
    dataset = COCO(str(tmp_path), dict(train="train.json", val="val.json"), dict(train="train", val="val"))
    assert read_splits(dataset)["val"] == [
        (1, tmp_path / "val/a.jpg", ("Caption 0", "Caption 1"), "val", None, (), None, False)
    ]


@pytest.mark.parametrize(
    ("kind", "file", "folder"),
    [(COCO, "dataset_coco.json", "."), (Flickr30k, "dataset_flickr30k.json", "flickr30k-images")],
)
def test_karpathys_split_trains_on_restval(tmp_path, kind, file, folder):
    entries = []
    for number, split in enumerate(("train", "restval", "val", "test")):
        part = "train2014" if split == "train" else "val2014"
        (tmp_path / folder / part).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / part / f"{number}.jpg").touch()
        entries.append({"filepath": part, "filename": f"{number}.jpg", "split": split, "sentences": [{"raw": "a"}]})
    (tmp_path / file).write_text(json.dumps({"images": entries}))
    assert sizes(kind(str(tmp_path))) == {"train": 2, "val": 1, "test": 1}


def test_rsicd_keeps_the_images_whose_captions_differ_in_the_splits_that_ask(tmp_path):
    entries = [
        {"filename": f"{split}{different}.jpg", "split": split, "sentences": [{"raw": text} for text in texts]}
        for split in ("train", "val")
        for different, texts in enumerate(["aaa", "aab", "abc"], start=1)
    ]
    (tmp_path / "dataset_rsicd.json").write_text(json.dumps({"images": entries}))
    kept = [record.image.stem for record in RSICD(str(tmp_path), min_distinct={"val": 3}).read()]
    assert kept == ["train1", "train2", "train3", "val3"]
    with pytest.raises(ValueError, match="not validation"):
        RSICD(str(tmp_path), min_distinct={"validation": 3})


def test_rsicd_holds_its_validation_out_of_train(tmp_path):
    given = {f"park_{number}.jpg": split for number, split in enumerate(["train"] * 30 + ["val"] * 4 + ["test"] * 5)}
    entries = [{"filename": name, "split": split, "sentences": [{"raw": "A park ."}]} for name, split in given.items()]
    (tmp_path / "dataset_rsicd.json").write_text(json.dumps({"images": entries}))
    (tmp_path / "RSICD_images").mkdir()
    for name in given:
        (tmp_path / "RSICD_images" / name).write_text(name)
    splits = read_splits(RSICD(str(tmp_path), hold_out=True))
    assert {split: Counter(given[record.image.name] for record in records) for split, records in splits.items()} == {
        "train": {"train": 27},
        "val": {"train": 3},
        "original_val": {"val": 4},
        "test": {"test": 5},
    }


def test_nwpu_starts_without_the_image_that_its_archive_lacks(tmp_path):
    given = {"airplane_110.jpg": "train", "airplane_111.jpg": "train", "airplane_112.jpg": "val"}
    entries = [{"filename": name, "split": split, "raw": "A plane ."} for name, split in given.items()]
    (tmp_path / "dataset_nwpu.json").write_text(json.dumps({"airplane": entries}))
    folder = tmp_path / "NWPU_images" / "airplane"
    folder.mkdir(parents=True)
    (folder / "airplane_110.jpg").touch()
    with pytest.raises(DataError, match=r"not found: [^;]*airplane_112.jpg\n"):
        read_splits(NWPU(str(tmp_path)))
    (folder / "airplane_112.jpg").touch()
    assert sizes(NWPU(str(tmp_path))) == {"train": 1, "val": 1}
    (folder / "airplane_111.jpg").touch()
    assert sizes(NWPU(str(tmp_path))) == {"train": 2, "val": 1}


def test_real_sydney_rsicd_and_nwpu(real_data):
    sydney, rsicd, nwpu = Sydney().read(), RSICD().read(), NWPU("nwpu_sample").read()
    assert Counter(record.split for record in sydney) == {"train": 497, "val": 58, "test": 58}
    assert [Counter(record.scene for record in sydney)[scene] for scene in ("residential", "airport")] == [242, 22]
    assert Counter(record.split for record in rsicd) == {"train": 8734, "val": 1094, "test": 1093}
    assert len({record.scene for record in rsicd}) == 30
    assert len(nwpu) == 120
    assert [caption_problems(records) for records in (sydney, rsicd, nwpu)] == [{}, {}, {}]
    assert all(record.image.is_file() and len(record.captions) == 5 for record in nwpu)
