"""``choose:FILE`` and ``--keywords``, with a tiny SigLIP. Scores are compared with those of transformers' own model."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.inference import lists
from modcap.inference.lists import read_lines

LINES = ["Forest", "two boats", "storage_tanks", "=desert."]
PHRASES = ["forest", "two boats", "storage tanks", "=desert"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("list.txt").write_text("\n".join(LINES))


@pytest.fixture
def photos():
    for name, colour in {"a.png": (200, 0, 0), "b.png": (0, 200, 0), "c.png": (0, 0, 200)}.items():
        noise = np.random.default_rng(0).integers(50, size=(32, 32, 3))
        Image.fromarray(np.uint8(noise + colour)).save(name)
    return ["a.png", "b.png", "c.png"]


@pytest.fixture
def cosines(siglip, photos):
    """Each photo's cosine with each phrase, and last with the neutral one."""
    from tokenizers import Tokenizer
    from transformers import SiglipModel

    model, tokenizer = (
        SiglipModel.from_pretrained(siglip.weights),
        Tokenizer.from_file(f"{siglip.weights}/tokenizer.json"),
    )
    tokenizer.enable_padding(length=64, pad_id=1)
    texts = [template.format(phrase) for phrase in [*PHRASES, lists.NEUTRAL] for template in lists.TEMPLATES]
    pixels = torch.tensor(np.array([Image.open(name) for name in photos])).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        both = model(torch.tensor([each.ids for each in tokenizer.encode_batch(texts)]), pixels)
    means = torch.nn.functional.normalize(both.text_embeds.unflatten(0, (-1, len(lists.TEMPLATES))).mean(1))
    return (both.image_embeds @ means.T).double()


def test_the_caption_is_the_line_that_fits_best_whatever_else_is_in_the_job(cosines, photos):
    captioner, shares = Captioner.load("choose:list.txt"), (lists.SHARPNESS * cosines[:, :-1]).softmax(1)
    captions = list(captioner.stream(photos, embedding=True))
    for caption, own in zip(captions, shares, strict=True):
        ranked, (best, order) = [caption, *caption.alternatives], own.topk(3)
        assert [each.text for each in ranked] == [LINES[n] for n in order]
        assert [each.confidence for each in ranked] == pytest.approx(best.tolist(), abs=0.01)
        assert np.linalg.norm(caption.embedding) == pytest.approx(1, abs=1e-3)
    assert captioner.caption(photos[1])[0].confidence == pytest.approx(captions[1].confidence, abs=1e-3)


def test_a_table_has_one_row_an_image_with_its_score_and_runners_up(cli, siglip, photos):
    cli("caption", "choose:list.txt", *photos, "--output", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    runners_up = ["runner_up_1", "runner_up_1_confidence", "runner_up_2", "runner_up_2_confidence"]
    assert (header, len(rows)) == (["image", "caption", "confidence", *runners_up], 3)
    assert all(float(row[2]) >= float(row[4]) >= float(row[6]) for row in rows)
    assert len(cli("caption", "choose:list.txt", *photos, "--n-best", 4).out.splitlines()) == 12
    Path("list.txt").write_text("\n".join(LINES[1:]))
    assert (
        "another model" in cli("caption", "choose:list.txt", *photos, "--output", "out.csv", "--resume", fails=True).err
    )


def test_one_line_is_a_search_whose_layer_is_coloured_by_score(cli, cosines, photos, write_raster, monkeypatch):
    margins = cosines[:, 1] - cosines[:, -1]
    monkeypatch.setattr(lists, "THRESHOLD", margins.mean().item())
    Path("list.txt").write_text("two boats\n")
    write_raster("a.tif", np.hstack([Image.open(name) for name in photos]).transpose(2, 0, 1), crs="EPSG:32631")
    cli("caption", "choose:list.txt", "a.tif", "--tile", 32, "--output", "out.gpkg")
    with closing(sqlite3.connect("out.gpkg")) as database:
        scores = [score for (score,) in database.execute("SELECT confidence FROM captions")]
        (style,) = database.execute("SELECT styleQML FROM layer_styles").fetchone()
    assert scores == pytest.approx((lists.SHARPNESS * (margins - margins.mean())).sigmoid().tolist(), abs=0.02)
    assert 'type="graduatedSymbol" attr="confidence"' in style
    assert f'upper="{max(scores)}"' in style


def test_keywords_are_the_lines_over_the_threshold_with_any_model(cli, trained, cosines, photos, monkeypatch):
    margins = cosines[:, :-1] - cosines[:, -1:]
    threshold = margins.flatten().sort().values[5:7].mean().item()
    monkeypatch.setattr(lists, "THRESHOLD", threshold)
    expected = [[LINES[n] for n in own.argsort(descending=True) if own[n] > threshold] for own in margins]
    assert [list(each.keywords) for each in Captioner.load(trained).caption(photos, keywords="list.txt")] == expected

    command = ["caption", trained, *photos, "--keywords", "list.txt", "--output"]
    cli(*command, "out.json")
    assert [row["keywords"] for row in json.loads(Path("out.json").read_text())] == expected
    cli(*command, "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [row["keywords"].lstrip("'") for row in csv.DictReader(file)] == list(map("; ".join, expected))
    Path("list.txt").write_text("river")
    assert "started with --keywords list.txt" in cli(*command, "out.csv", "--resume", fails=True).err


def test_a_list_is_read_as_people_save_it():
    Path("list.txt").write_bytes("\ufeffForest \r\n\r\n\tdense  town\r\n---\rforest\r\n".encode())
    assert read_lines(Path("list.txt")) == ["Forest", "dense town"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "has 0 entries"),
        ("forest".encode("utf-16"), "Save it as UTF-8"),
        (b"forest\n" + b"boat, " * 60, "line 2 has over 300 characters"),
        (b"dense_town\ndense town", 'cannot tell "dense town" from "dense_town"'),
        (None, "is no file"),
    ],
)
def test_a_list_that_cannot_be_used_says_why(siglip, content, message):
    if content:
        Path("bad.txt").write_bytes(content)
    with pytest.raises(ModcapError, match=message):
        Captioner.load("choose:bad.txt")


def test_a_list_that_is_named_as_a_model_is_told_its_prefix():
    with pytest.raises(ModcapError, match=r"name it as choose:list\.txt"):
        Captioner.load("list.txt")


def test_a_list_may_run_in_int8(siglip, photos):
    pytest.importorskip("onnxruntime")
    exact, fast = (
        next(Captioner.load("choose:list.txt", device="cpu", precision=precision).stream(photos, embedding=True))
        for precision in ("fp32", "int8")
    )
    assert exact.embedding @ fast.embedding > 0.95 and not np.array_equal(exact.embedding, fast.embedding)
