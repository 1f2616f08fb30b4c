import json

import pytest

import modcap
from modcap.data.audit import read_splits
from modcap.engine.compare import compare
from modcap.engine.run_folder import RunFolder
from modcap.errors import ConfigError
from modcap.registry import DATASETS

SCENES = {"type": "GeneratedScenes", "num_images": 61, "size": 64}


def sampled(**arguments):
    return read_splits(DATASETS.build({"type": "Subset", "dataset": SCENES, **arguments}))


def test_it_samples_the_named_splits_and_keeps_the_others(scenes):
    splits = sampled(train=20, val=1000)
    assert len(splits["train"]) == 20
    assert splits["train"] == [record for record in scenes.train if record in splits["train"]] != scenes.train[:20]
    assert (splits["val"], splits["test"]) == (scenes.val, scenes.test)


def test_a_smaller_sample_lies_within_a_larger_one_of_its_seed():
    assert set(sampled(train=10)["train"]) < set(sampled(train=20)["train"])
    assert sampled(train=10, seed=1)["train"] != sampled(train=10)["train"]


@pytest.mark.parametrize("size", [1, -5, 0.1, "many"])
def test_a_size_that_is_no_count_is_refused(size):
    with pytest.raises(ConfigError, match="train"):
        sampled(train=size)


def test_a_run_on_a_sample_can_reuse_a_prerequisite_of_all_the_data(tiny, trained, planned, tmp_path):
    options = {"dataset": {"type": "Subset", "dataset": SCENES, "train": 16}, "prerequisites.scene.dataset.train": None}
    assert planned(tiny, options).needs[0].cache_key == planned(tiny).needs[0].cache_key
    modcap.train(tiny, options=options, work_dir=tmp_path)
    assert len(json.loads((tmp_path / "split.json").read_text())["train"]) == 16
    assert "`GeneratedScenes`, with 16 train" in (tmp_path / "model" / "README.md").read_text()
    (table,) = compare([RunFolder(trained), RunFolder(tmp_path)], "test")
    assert table.title.startswith("GeneratedScenes") and "trained on different ones" in table.title
