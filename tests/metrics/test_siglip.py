import json
import runpy
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import modcap
from modcap.data.images.picture import Picture
from modcap.models.siglip import ImageText

SAID = {"a.png": "A red boat", "x/b.png": "two planes", "y/b.png": "the sea"}
WANTED = {"a.png": ["a boat", "the desert"], "x/b.png": ["two planes", "it"], "y/b.png": ["a view"]}


@pytest.fixture
def photos(scenes, tmp_path):
    for name, record in zip(SAID, scenes.train, strict=False):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(record.image, tmp_path / "photos" / name)
    return tmp_path / "photos"


def test_scores_follow_clipscores_formulas(siglip, photos):
    scores = modcap.evaluate(SAID, WANTED, images=photos, metrics=["SigLIP", "RefSigLIP"], per_image=True)
    for row, (name, caption) in zip(scores.per_image, SAID.items(), strict=True):
        said, *wanted = siglip.embed_texts([f"A photo depicts {text}" for text in (caption, *WANTED[name])])
        fit = 2.5 * (float(siglip.embed_images([Picture(photos / name)])[0] @ said) + 0.2)
        assert fit > 0
        both = 2 / (1 / fit + 1 / max(float(own @ said) for own in wanted))
        assert row == pytest.approx({"image": name, "SigLIP": fit, "RefSigLIP": both}, abs=2e-3)
    assert scores["SigLIP"] == pytest.approx(np.mean([row["SigLIP"] for row in scores.per_image]))


def test_what_caption_wrote_is_scored_with_no_references(cli, siglip, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("said.json").write_text(json.dumps([{"image": f"photos/{name}", "caption": SAID[name]} for name in SAID]))
    printed = cli("evaluate", "said.json", "--images", "photos", "--per-image", "each.json", "--intervals", "--json")
    scores, each = json.loads(printed.out), json.loads(Path("each.json").read_text())
    expected = modcap.evaluate(SAID, WANTED, images=photos, metrics=["SigLIP"], per_image=True)
    assert each == [row | {"image": f"photos/{row['image']}"} for row in expected.per_image]
    low, high = scores.pop("intervals")["SigLIP"]
    assert scores == expected
    assert min(row["SigLIP"] for row in each) - 1e-9 < low < scores["SigLIP"] < high


def test_images_add_both_scores_and_are_found_by_the_references_file_names(siglip, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("modcap.metrics.scorers.has_java", lambda: False)
    names = {7: "a.png", 8: "y/b.png"}
    images = [{"id": key, "file_name": name} for key, name in names.items()]
    captions = [{"image_id": key, "caption": "a boat"} for key in names]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": captions}))
    scores = modcap.evaluate({key: SAID[name] for key, name in names.items()}, tmp_path / "coco.json", images=photos)
    assert list(scores)[-3:] == ["CIDEr", "SigLIP", "RefSigLIP"]
    assert scores["SigLIP"] == modcap.evaluate({name: SAID[name] for name in names.values()}, images=photos)["SigLIP"]


def test_an_empty_caption_scores_0(siglip, photos):
    scores = modcap.evaluate({"a.png": " ."}, {"a.png": "a boat"}, images=photos, metrics=["SigLIP", "RefSigLIP"])
    assert scores == {"SigLIP": 0, "RefSigLIP": 0}


@pytest.mark.parametrize(
    ("said", "options", "message"),
    [
        ({"c.png": "a boat"}, {}, r"no image for: c\.png"),
        ({"b.png": "a boat"}, {}, r"several images: b\.png \(x/b\.png or y/b\.png\)"),
        ({"a.png": ["a boat", "a ship"]}, {}, r"several captions for: a\.png"),
        ({}, {}, "lists no images"),
        (SAID, {"metrics": ["RefSigLIP", "BLEU"]}, "RefSigLIP, BLEU: references are needed"),
        (SAID, {"split": "test"}, "there are none"),
        (SAID, {"images": "nowhere"}, "nowhere is no folder"),
        (SAID, {"images": None}, "--images"),
        (SAID, {"images": None, "references": WANTED, "metrics": ["siglip"]}, "SigLIP: the images are needed"),
    ],
)
def test_a_mistake_is_named(siglip, photos, said, options, message):
    with pytest.raises(modcap.ModcapError, match=message):
        modcap.evaluate(said, **{"images": photos} | options)


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "expert_ratings.py"))


def test_tau_c_counts_every_pair(benchmark):
    rng = np.random.default_rng(0)
    ratings = rng.integers(1, 5, 60)
    scores = ratings + rng.integers(6, size=60)
    pairs = combinations(zip(scores, ratings, strict=True), 2)
    surplus = sum(np.sign(a - b) * np.sign(x - y) for (a, x), (b, y) in pairs)
    assert benchmark["tau_c"](scores, ratings) == pytest.approx(2 * surplus / (60**2 * 3 / 4))


def test_the_ratings_are_the_published_protocols(benchmark, real_data):
    assert len(benchmark["read_ratings"](real_data / "flickr8k")) == 3 * 5664


def test_the_benchmark_embeds_each_image_and_text_once(benchmark, siglip, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "images").mkdir()
    for number in range(3):
        shutil.copy(scenes.train[number].image, tmp_path / "images" / f"{number}.png")
    (tmp_path / "Flickr8k.token.txt").write_text("".join(f"{n}.png#0\t{n} boats\n" for n in range(3)))
    rated = [f"{image}.png\t{n}.png#0\t1\t{n + 1}\t2\n" for image in range(3) for n in range(3)]
    (tmp_path / "ExpertAnnotations.txt").write_text("".join(rated))
    texts, images, embed, see = [], [], ImageText._embed, ImageText.see
    monkeypatch.setattr(ImageText, "_embed", lambda self, batch: texts.extend(batch) or embed(self, batch))
    monkeypatch.setattr(ImageText, "see", lambda self, batch: images.extend(batch) or see(self, batch))
    for count in (2, 3):
        benchmark["main"](["--root", str(tmp_path), "--images", str(count), "--output", str(tmp_path / "tau.json")])
        assert json.loads((tmp_path / "tau.json").read_text())["ratings"] == count * 2 * 3
        assert (len(images), len(texts)) == (count, 3)
