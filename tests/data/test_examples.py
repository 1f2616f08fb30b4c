"""Class folders and labelled polygons as datasets."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modcap
from modcap import Captioner, ModcapError
from modcap.data.annotations.reading import read_annotations
from modcap.data.datasets.custom import Custom
from modcap.data.images.ground import size_on_ground
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering

UTM, EAST, NORTH = "EPSG:32631", 500_000, 1000


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(name)


def labels(folder):
    return {record.id: (record.captions, record.scene, record.split) for record in read_annotations(Path(folder))}


def test_class_folders_give_captions_and_scenes():
    draw("d/Images/Dense forest/a.png", "d/Images/Dense forest/2020/b.png", "d/Images/河/c.png", "d/Images/loose.png")
    draw("d/Images/.ipynb_checkpoints/a.png")
    assert labels("d") == {
        "Images/Dense forest/2020/b.png": (("Dense forest",), "dense forest", None),
        "Images/Dense forest/a.png": (("Dense forest",), "dense forest", None),
        "Images/loose.png": ((), None, None),
        "Images/河/c.png": (("河",), "河", None),
    }


def test_class_folders_may_lie_in_splits_and_in_any_letter_case():
    draw("d/Train/River/a.png", "d/Train/road/b.png", "d/valid/river/c.png")
    expected = [(("River",), "river", "train"), (("road",), "road", "train"), (("River",), "river", "val")]
    assert list(labels("d").values()) == expected


def test_class_folders_need_no_exiftool_and_one_class_is_no_dataset(monkeypatch):
    monkeypatch.setenv("PATH", "")
    draw("d/river/a.png")
    with pytest.raises(ModcapError, match="no annotation files"):
        labels("d")
    draw("d/road/b.png")
    assert len(labels("d")) == 2


def test_a_class_that_is_all_held_out_is_named(capsys):
    draw(*(f"d/{name}/a.png" for name in "abcde"))
    held_out = sorted(record.scene for record in Custom("d").read() if record.split != "train")
    assert f"every example of {', '.join(held_out)} is held out" in capsys.readouterr().err


def write_labels(path, boxes, **fields):
    """Writes a polygon for each box, which is in pixels of 2 m."""
    pyogrio, shapely = pytest.importorskip("pyogrio"), pytest.importorskip("shapely")
    shapes = shapely.transform(shapely.box(*np.transpose(boxes)), lambda points: points * [2, -2] + [EAST, NORTH])
    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in fields.values()]
    pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, list(fields), geometry_type="Polygon", crs=UTM)
    return Path(path)


def test_labelled_polygons_are_cut_with_all_their_bands_and_their_place(write_raster, capsys):
    values = np.random.default_rng(0).integers(1, 3000, (5, 128, 256), dtype=np.uint16)
    values[..., 224:] = 0
    write_raster("scene.tif", values, (EAST, NORTH), crs=UTM)
    boxes = [(0, 0, 32, 32), (32, 0, 64, 32), (0, 32, 96, 96), (224, 0, 256, 32), (900, 0, 932, 32), (0, 96, 32, 128)]
    fields = {"comment": ["check", *[None] * 5], "Class": ["River", "road", "town", "road", "road", None]}
    records = read_annotations(write_labels("labels.gpkg", boxes, **fields), Path("scene.tif"))

    found = [(record.captions, record.scene, record.group) for record in records]
    assert found[:2] == [(("River",), "river", "feature 1"), (("road",), "road", "feature 2")]
    assert found[2:] == [(("town",), "town", "feature 3")] * 6
    shown = Picture(records[1].image, Rendering(bands=[5, 3, 1])).values()
    assert np.array_equal(shown, values[[4, 2, 0], :32, 32:64].transpose(1, 2, 0))
    assert size_on_ground(records[-1].image) == pytest.approx((64, 64), rel=1e-3)
    said = capsys.readouterr().err
    for reason in ("4 (Class road): only 0% of it lies on", "5 (Class road): it lies outside", "6: it has no Class"):
        assert f"feature {reason}" in said


def test_labelled_polygons_say_what_they_lack(write_raster):
    write_raster("scene.tif", np.full((3, 32, 32), 9, np.uint8), (EAST, NORTH), crs=UTM)
    path = write_labels("labels.geojson", [(0, 0, 32, 32)], Nutzung=["Wald"], Gemeinde=["Au"])
    with pytest.raises(ModcapError, match=r"as in --images scene\.tif"):
        read_annotations(path)
    with pytest.raises(ModcapError, match=r"--columns caption=NAME \(Nutzung, Gemeinde\)"):
        read_annotations(path, Path("scene.tif"))
    (record,) = read_annotations(path.rename("labels.json"), Path(), {"caption": "nutzung", "group": "Gemeinde"})
    assert (record.captions, record.group) == (("Wald",), "au")


def test_a_model_learns_polygons_and_records_their_ground_size(write_raster):
    classes = np.arange(12) % 2
    values = np.random.default_rng(0).integers(1, 50, (3, 32, 32 * 12), dtype=np.uint8)
    values[0] += np.repeat(classes * 200, 32).astype(np.uint8)
    write_raster("scene.tif", values, (EAST, NORTH), crs=UTM)
    names = np.array(["Open water", "roofs"])[classes].tolist()
    write_labels("labels.shp", [(32 * n, 0, 32 * n + 32, 32) for n in range(8)], landuse=names[:8])
    backbone = {"type": "Timm", "name": "test_resnet", "weights": None, "image_size": 32}
    options = {"model.backbone": backbone, "metrics": ["CIDEr"]}
    model = modcap.train("instant/custom", data="labels.shp", images="scene.tif", options=options, refit=True).model
    assert [tile.caption.text for tile in Captioner.load(model).tiles("scene.tif")] == names

    config = json.loads((model / "config.json").read_text())
    assert config.pop("ground_size") == pytest.approx(64, rel=1e-3)
    (model / "config.json").write_text(json.dumps(config))
    assert [tile.window.width for tile in Captioner.load(model).tiles("scene.tif")] == [256, 256]
