import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import modcap


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "model")


def test_a_copy_of_the_model_gives_the_runs_predictions(cli, model, trained, scenes, tmp_path, monkeypatch):
    for variable in ("MODCAP_CACHE", "MODCAP_DATA"):
        monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    cli("caption", model, scenes.root / "test", "--output", tmp_path / "out.json", "--batch-size", 4)
    predictions = json.loads((trained / "predictions.json").read_text())
    expected = [{"image": str(r.image), "caption": p["caption"]} for r, p in zip(scenes.test, predictions, strict=True)]
    assert json.loads((tmp_path / "out.json").read_text()) == expected
    assert not (tmp_path / "nothing").exists()


def test_paths_images_and_arrays_are_captioned_alike(model, scenes):
    captioner, path = modcap.Captioner.load(model), scenes.test[0].image
    (alone,) = captioner.caption(path)
    for result in captioner.caption([str(path), Image.open(path), np.asarray(Image.open(path))]):
        assert (result.text, result.confidence) == (alone.text, pytest.approx(alone.confidence, abs=1e-3))
    assert captioner.caption([]) == []


def test_a_given_stretch_applies_each_files_offset(model, tmp_path, write_raster, capsys):
    rasterio = pytest.importorskip("rasterio")
    values = np.random.default_rng(0).integers(1, 3000, size=(3, 64, 64), dtype=np.uint16)
    for name, shift in (("a.tif", 0), ("b.tif", 1000)):
        write_raster(tmp_path / name, values + shift)
        with rasterio.open(tmp_path / name, "r+") as raster:
            raster.scales, raster.offsets = [1e-4] * 3, [shift * -1e-4] * 3
    captioner = modcap.Captioner.load(model, stretch=[0, 3000])
    plain, shifted = captioner.caption([tmp_path / "a.tif", tmp_path / "b.tif"], attention=True)
    assert np.array_equal(plain.preview, shifted.preview)
    assert "b.tif declares the scale 0.0001 and the offset -0.1" in capsys.readouterr().err


def test_each_file_with_further_pages_is_named(cli, model, tmp_path):
    page = Image.new("RGB", (8, 8), "green")
    for name in ("a.tif", "b.tif"):
        page.save(tmp_path / name, save_all=True, append_images=[page])
    assert cli("caption", model, tmp_path / "a.tif", tmp_path / "b.tif").err.count("has further pages") == 2


def test_one_bad_file_does_not_cost_the_others(cli, model, scenes, tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    result = cli("caption", model, tmp_path / "bad.png", scenes.test[0].image, fails=True)
    assert "bad.png: not an image" in result.err
    assert result.out.startswith(f"{scenes.test[0].image}\t")


def test_a_spreadsheet_takes_a_name_as_text(cli, model, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(scenes.test[0].image, "=1+1.png")
    cli("caption", model, "=1+1.png", "--output", "out.CSV")
    assert next(csv.DictReader((tmp_path / "out.CSV").read_text().splitlines()))["image"] == "'=1+1.png"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "damaged"),
        ("vocabulary.json", lambda content: content[:9], "damaged"),
        ("vocabulary.json", lambda content: b'["a"]', "do not fit"),
        ("config.json", lambda content: b"{}", "not written by modcap"),
        ("config.json", lambda content: content.replace(b'"format_version": ', b'"format_version": 9'), "Upgrade"),
        ("config.json", lambda content: content.replace(b'"CMSA"', b'"os.abort"'), "not among"),
    ],
)
def test_a_bad_model_folder_says_so(model, name, change, message):
    (model / name).write_bytes(change((model / name).read_bytes()))
    with pytest.raises(modcap.ModcapError, match=message):
        modcap.Captioner.load(model)


def test_decoding_options_from_python(model, scenes):
    captioner, paths = modcap.Captioner.load(model), [record.image for record in scenes.test]

    def lengths(**options):
        return {len(caption.text.split()) for caption in captioner.caption(paths, **options)}

    assert max(lengths(max_length=2)) == 2
    assert min(lengths(min_length=11)) >= 11
    (best,) = captioner.caption(paths[0], n_best=4)
    assert len({caption.text for caption in (best, *best.alternatives)}) == 4
    assert captioner.caption(paths, top_p=0.9, seed=1) == captioner.caption(paths, top_p=0.9, seed=1)
    assert captioner.caption(paths, top_p=0.9, seed=1) != captioner.caption(paths, top_p=0.9, seed=2)
    assert [c.text for c in captioner.caption(paths, top_k=1)] == [
        c.text for c in captioner.caption(paths, beam_size=1)
    ]
    for options, message in (({"beam_sise": 2}, "beam_size"), ({"top_k": 2, "beam_size": 2}, "take no beam size")):
        with pytest.raises(modcap.ModcapError, match=message):
            captioner.caption(paths, **options)


def test_alternatives_and_confidence_in_files(cli, model, scenes, tmp_path):
    for name in ("out.jsonl", "out.csv"):
        cli("caption", model, scenes.test[0].image, "--n-best", 2, "--confidence", "--output", tmp_path / name)
    best = json.loads((tmp_path / "out.jsonl").read_text())
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    expected = [(entry["caption"], entry["confidence"]) for entry in (best, *best["alternatives"])]
    assert [(row["caption"], float(row["confidence"])) for row in rows] == expected
    assert 0 < best["confidence"] < 1


def test_attention_has_a_map_per_word_and_a_figure_per_image(cli, model, scenes, tmp_path):
    (caption,) = modcap.Captioner.load(model).caption(scenes.test[0].image, attention=True)
    assert caption.attention.grid.shape == (len(caption.text.split()), 2, 2)
    assert caption.attention.grid.sum(axis=(1, 2)) == pytest.approx(1)
    twin = shutil.copy(scenes.test[1].image, tmp_path / scenes.test[0].image.name)
    cli("caption", model, scenes.test[0].image, twin, "--show-attention", tmp_path / "figures")
    assert [Image.open(path).width for path in (tmp_path / "figures").iterdir()] == [1000, 1000]


def test_figures_are_saved_as_pdf_with_no_type_3_font(cli, model, scenes, tmp_path):
    command = ["caption", model, scenes.test[0].image, "--figure-format", "pdf"]
    assert "--show-attention" in cli(*command, fails=True).err
    cli(*command, "--show-attention", tmp_path)
    content = (tmp_path / f"{scenes.test[0].image.stem}.attention.pdf").read_bytes()
    assert content.startswith(b"%PDF")
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


def test_a_prefix_comes_back_as_typed_from_a_word_vocabulary(trained, scenes):
    (caption,) = modcap.Captioner.load(trained).caption(scenes.test[0].image, prefix="The Picture shows:")
    assert caption.text.startswith("The Picture shows: ")
