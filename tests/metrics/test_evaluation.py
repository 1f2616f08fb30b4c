import csv
import json

import pytest

import modcap
from modcap.registry import METRICS

PREDICTIONS = {"a.jpg": "a dog", "b.jpg": "two red boats"}
REFERENCES = {"a.jpg": ["a brown dog", "A dog."], "b.jpg": "two boats"}


def test_mappings_score_as_files_do(tmp_path):
    for name, content in (("said.json", PREDICTIONS), ("wanted.json", REFERENCES)):
        (tmp_path / name).write_text(json.dumps(content))
    scores = modcap.evaluate(PREDICTIONS, REFERENCES, metrics=["BLEU", "CIDEr"], intervals=True)
    assert scores == modcap.evaluate(tmp_path / "said.json", str(tmp_path / "wanted.json"), metrics=["BLEU", "CIDEr"])
    assert (scores.images, scores["Bleu_1"]) == (2, pytest.approx(4 / 5))
    assert scores.intervals["Bleu_1"] == pytest.approx((2 / 3, 1))


def test_one_image_is_scored_without_cider(capsys):
    scores = modcap.evaluate({"a.jpg": "a dog"}, {"a.jpg": ["a brown dog"]})
    assert scores["ROUGE_L"] == pytest.approx(2.44 * (2 / 3) / (2 / 3 + 1.44))
    assert "CIDEr" not in scores
    assert "CIDEr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("predictions", "message"), [({"a.jpg": "a dog"}, "no prediction for: b.jpg"), ({"a.jpg": None}, "as text")]
)
def test_a_mistake_in_a_mapping_is_named(predictions, message):
    with pytest.raises(modcap.ModcapError, match=message):
        modcap.evaluate(predictions, REFERENCES, metrics=["BLEU"])


@pytest.mark.parametrize("caption", ["a " * 201, "a" * 500_000], ids=["words", "characters"])
def test_a_caption_past_the_limit_is_refused(tmp_path, caption):
    (tmp_path / "said.csv").write_text(f'image,caption\na.jpg,"{caption}"\nb.jpg,a boat\n')
    with pytest.raises(modcap.ModcapError, match=r"at most 200 words .* the prediction for a\.jpg"):
        modcap.evaluate(tmp_path / "said.csv", REFERENCES, metrics=["BLEU"])
    with pytest.raises(modcap.ModcapError, match=r"a reference for a\.jpg"):
        modcap.evaluate(PREDICTIONS, tmp_path / "said.csv", metrics=["BLEU"])


@pytest.mark.parametrize("extra", [{}, {"c.jpg": "a dark room"}])
def test_an_image_whose_references_are_all_unfit_is_not_scored(tmp_path, capsys, extra):
    rows = [{"image": name, "caption": texts} for name, texts in REFERENCES.items()]
    rows += [{"image": name, "caption": "Too dark to tell", "is_precanned": True} for name in ("a.jpg", "c.jpg")]
    (tmp_path / "wanted.json").write_text(json.dumps(rows))
    scores = modcap.evaluate(PREDICTIONS | extra, tmp_path / "wanted.json", metrics=["CIDEr"])
    assert (scores.images, scores) == (2, modcap.evaluate(PREDICTIONS, REFERENCES, metrics=["CIDEr"]))
    assert "left out 1 of 3 images, with no reference: c.jpg" in capsys.readouterr().err


def test_references_with_no_caption_at_all_are_refused():
    with pytest.raises(modcap.ModcapError, match="no reference caption for any"):
        modcap.evaluate({"a.jpg": "a dog"}, {"a.jpg": []}, metrics=["BLEU"])


@pytest.mark.parametrize(
    ("said", "references"),
    [("2023/3.png", None), ("2023/3.png", {"3.png": "a dog"}), ("3.png", {"2023/3.png": "a dog"})],
)
def test_a_missing_image_is_not_scored_by_its_namesake(siglip, tmp_path, said, references):
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024/3.png").touch()
    with pytest.raises(modcap.ModcapError, match=r"(no image for|not among the references): 2023/3\.png"):
        modcap.evaluate({said: "a dog"}, references, images=tmp_path, metrics=["SigLIP"])


def test_a_caption_at_the_limit_is_scored():
    assert modcap.evaluate({"a": "a " * 200}, {"a": "A " * 200}, metrics=["ROUGE_L"]) == {"ROUGE_L": 1}


def test_each_images_scores_are_pycocoevalcaps_under_the_predictions_own_names():
    said = {"photos/B.JPG": "two red boats", "a": "a dog"}
    metrics = ["BLEU", "ROUGE_L", "CIDEr", "Pycocoevalcap"]
    scores = modcap.evaluate(said, REFERENCES, metrics=metrics, per_image=True)
    assert [row.pop("image") for row in scores.per_image] == ["a", "photos/B.JPG"]
    assert [row["Bleu_1"] for row in scores.per_image] == pytest.approx([1, 2 / 3])
    for row in scores.per_image:
        assert row.keys() == scores.keys()
        assert row == pytest.approx({name: row[name.removesuffix("_coco") + "_coco"] for name in row})


def test_a_plugins_metric_is_run_on_each_image_alone(monkeypatch):
    class Longest:
        def __call__(self, references, predictions):
            return {"longest": max(len(said.split()) for (said,) in predictions.values())}

    monkeypatch.setitem(METRICS.parts(), "Longest", Longest)
    scores = modcap.evaluate(PREDICTIONS, REFERENCES, metrics=["Longest"], per_image=True)
    assert scores == {"longest": 3}
    assert scores.per_image == [{"image": "a.jpg", "longest": 2}, {"image": "b.jpg", "longest": 3}]


def test_the_per_image_file_is_json_or_csv_and_never_an_input(cli, tmp_path):
    (said := tmp_path / "said.csv").write_text("image,prediction,reference\na.jpg,a dog,a dog\nb.jpg,a boat,planes\n")
    command = ["evaluate", said, "--metrics", "ROUGE_L", "--per-image"]
    cli(*command, tmp_path / "each.json")
    expected = [{"image": "a.jpg", "ROUGE_L": 1}, {"image": "b.jpg", "ROUGE_L": 0}]
    assert json.loads((tmp_path / "each.json").read_text()) == expected
    cli(*command, tmp_path / "each.csv")
    rows = csv.reader((tmp_path / "each.csv").read_text("utf-8-sig").splitlines())
    assert list(rows) == [["image", "ROUGE_L"], ["a.jpg", "1.0"], ["b.jpg", "0.0"]]
    assert "ends in .json" in cli(*command, tmp_path / "each.txt", fails=True).err
    assert "is also an input" in cli(*command, said, fails=True).err
