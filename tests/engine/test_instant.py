import csv
import json

import pytest

import modcap
from modcap import Captioner, ModcapError
from modcap.models import CiderRegression

BACKBONE = dict(type="Timm", name="test_resnet", weights=None, image_size=32)
OPTIONS = {"model.backbone": BACKBONE, "metrics": ["CIDEr"]}


def written(caption):
    return f"{caption.title()}, at 3.5 m/px (É)!"


@pytest.fixture(scope="module")
def table(scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("instant") / "captions.csv"
    rows = [(r.image, written(r.captions[0]), r.split) for r in (*scenes.train, *scenes.val, *scenes.test)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    return path


@pytest.fixture(scope="module")
def run(table):
    return modcap.train("instant/custom", data=table, options=OPTIONS, work_dir=table.parent / "run")


def test_its_folder_captions_as_it_was_scored_in_the_users_own_words(run, scenes):
    captions = Captioner.load(run.model).caption([record.image for record in scenes.test])
    predictions = json.loads((run.folder / "predictions.json").read_text(encoding="utf-8"))
    assert [caption.text for caption in captions] == [row["caption"] for row in predictions]
    assert {caption.text for caption in captions} <= {written(record.captions[0]) for record in scenes.train}
    assert "Every training caption" in (run.model / "README.md").read_text(encoding="utf-8")


def test_a_fit_from_python_gives_the_same_captions_and_confidences(run, scenes):
    captioner = Captioner.load(run.model)
    known, new = (list(captioner.stream([r.image for r in own], embedding=True)) for own in (scenes.train, scenes.test))
    fitted = CiderRegression.fit([each.embedding for each in known], [[written(r.captions[0])] for r in scenes.train])
    for (best,), caption in zip(fitted.choose([each.embedding for each in new]), new, strict=True):
        assert best == (caption.text, pytest.approx(caption.confidence, abs=0.01))


def test_a_prefix_chooses_among_the_captions_that_have_it(run, scenes):
    captioner = Captioner.load(run.model)
    (best,) = captioner.caption([scenes.test[0].image], prefix="three", n_best=3)
    texts = [each.text for each in (best, *best.alternatives)]
    assert len(set(texts)) == 3
    assert all(text.startswith("Three ") for text in texts)
    before_comma = best.text.partition(",")[0]
    assert captioner.caption([scenes.test[0].image], prefix=before_comma)[0].text == best.text
    with pytest.raises(ModcapError, match="no training caption has that prefix"):
        captioner.caption(scenes.test[0].image, prefix="Zebras")


@pytest.mark.parametrize("flags", [["--beam-size", 3], ["--top-k", 5]])
def test_what_needs_a_decoder_is_refused(run, scenes, cli, flags):
    assert (
        "chooses among its training captions" in cli("caption", run.model, scenes.test[0].image, *flags, fails=True).err
    )


def test_a_model_with_no_regression_says_so(trained, scenes, cli):
    assert "not trained for" in cli("caption", trained, scenes.test[0].image, "--search", "Retrieval", fails=True).err


def test_a_refit_holds_every_image_and_a_folder_without_its_regression_is_damaged(table, tmp_path):
    run = modcap.train("instant/custom", data=table, options=OPTIONS, work_dir=tmp_path, refit=True)
    assert len(CiderRegression.load(run.model).captions) == 61
    (run.model / "regression.safetensors").unlink()
    with pytest.raises(ModcapError, match="is damaged"):
        Captioner.load(run.model)
