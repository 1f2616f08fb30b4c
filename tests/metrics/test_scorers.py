import json
import shutil

import pytest

from modcap.errors import ConfigError, DataError
from modcap.metrics.scorers import CIDEr, Scorer


def test_the_published_scores_of_the_coco_example(real_data):
    folder = real_data / "metrics" / "coco_fakecap"
    references, raw, expected = (
        json.loads((folder / name).read_bytes())
        for name in ("gts.json", "captions_val2014_fakecap_results.json", "expected_scores.json")
    )
    scores = Scorer()([entry["caption"] for entry in raw], [references[str(entry["image_id"])] for entry in raw])
    assert ("METEOR" in scores) == bool(shutil.which("java"))
    # The published references keep one full stop, in "bat.", which our tokeniser drops.
    assert scores == pytest.approx({name: expected[name] for name in scores}, abs=2e-4)
    tokenised = json.loads((folder / "res.json").read_bytes())
    assert CIDEr()({key: references[key] for key in tokenised}, tokenised) == pytest.approx(
        {"CIDEr": expected["CIDEr"]}
    )


def test_without_java_the_other_scores_remain(monkeypatch):
    monkeypatch.setenv("PATH", "")
    scores = Scorer()(
        ["A red boat sails by.", "two planes are parked here"],
        [["a red boat sails by"], ["Two planes are parked here!"]],
    )
    assert scores == pytest.approx({"Bleu_1": 1, "Bleu_2": 1, "Bleu_3": 1, "Bleu_4": 1, "ROUGE_L": 1, "CIDEr": 10})
    with pytest.raises(ConfigError, match="needs Java"):
        Scorer(["meteor"])


def test_cider_on_one_image_explains_itself():
    with pytest.raises(DataError, match="on one image it is always 0"):
        Scorer("CIDEr")(["a boat"], [["a boat"]])
