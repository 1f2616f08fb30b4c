import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner
from modcap.data.images.picture import Picture
from modcap.errors import DataError
from modcap.models.backbones.precomputed import PrecomputedRegions

FEATURES = np.float32([[1, 2, 3], [4, 5, 6]])
BOXES = np.float32([[0, 0, 10, 5], [10, 5, 20, 10]])


def b64(array):
    return base64.b64encode(array.tobytes()).decode()


ROW = f"42\t20\t10\t2\t{b64(BOXES)}\t{b64(FEATURES)}"


def regions_of(path, image, dim=3):
    backbone = PrecomputedRegions(str(path), dim, max_regions=12)
    return backbone(backbone.read(Picture(image))[None])


@pytest.mark.parametrize("form", ["bottom-up", "windows", "vinvl", "vinvl-features", "npz"])
def test_every_form_gives_the_same_regions(tmp_path, form):
    image, folder = tmp_path / "COCO_val2014_000000000042.jpg", tmp_path / "regions"
    Image.new("RGB", (20, 10)).save(image)
    folder.mkdir()
    objects = [{"rect": BOXES[n].tolist(), "conf": 0.9 - n / 2, "feature": b64(FEATURES[n])} for n in (1, 0)]
    if form == "npz":
        np.savez(folder / "42.npz", x=FEATURES, bbox=BOXES, image_w=20, image_h=10)
    else:
        text = {"bottom-up": ROW, "windows": f"\ufeff{ROW}\r\n\r\n", "vinvl": "42\t" + json.dumps({"objects": objects})}
        positions = np.float32([[0, 0, 0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 1, 1, 0.5, 0.5]])
        text["vinvl-features"] = f"42\t2\t{b64(np.hstack([FEATURES, positions]))}"
        (folder / "a.tsv").write_bytes(text[form].encode())
    found = regions_of(folder, image)
    assert found.regions[found.mask].tolist() == FEATURES.tolist()
    assert found.boxes[found.mask].tolist() == [[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW[:-5], r"row 2 \(42.jpg\) is damaged"),
        (ROW[:-16], "row 2 .* 3 values where 2 x 3"),
        (ROW.rpartition("\t")[0], "row 2 .* 5 columns"),
        (ROW.replace(b64(FEATURES), b64(FEATURES * np.nan)), "row 2 .* NaN"),
        ('42\t{"objects": [{}]}', "row 2 .* 'conf' is missing"),
        (f"{ROW}\n{ROW}", "row 3: .* already has regions in .*row 2"),
        ("", "no regions for 42.jpg"),
    ],
)
def test_a_damaged_row_is_named(tmp_path, row, message):
    (tmp_path / "a.tsv").write_text(f"7{ROW}\n{row}\n")
    with pytest.raises(DataError, match=message):
        regions_of(tmp_path / "a.tsv", "42.jpg")


def test_a_real_vinvl_row(real_data, tmp_path):
    Image.new("RGB", (300, 500)).save(tmp_path / "AB-H-1942-II_S223.jpg")
    found = regions_of(real_data / "vinvl_sample" / "predictions.tsv", tmp_path / "AB-H-1942-II_S223.jpg", 2048)
    assert found.mask.sum() == 10
    assert found.scores[0, 0].item() == pytest.approx(0.96288, abs=1e-5)


def test_a_captioner_trains_on_them_alone(cli, tiny, scenes, tmp_path):
    (tmp_path / "regions").mkdir()
    for record in (*scenes.train, *scenes.val, *scenes.test):
        np.savez(tmp_path / "regions" / f"{record.id}.npz", features=FEATURES[: record.id % 3])
    regions = dict(type="PrecomputedRegions", path=str(tmp_path / "regions"), dim=3)
    options = [
        "model.backbone=None",
        "init_from.backbone=None",
        "model.encoder.num_layers=0",
        f"model.regions={regions}",
    ]
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", *options)
    (caption,) = Captioner.load(tmp_path).caption(scenes.test[0].image)
    assert caption.text == json.loads((tmp_path / "predictions.json").read_text())[0]["caption"]


def test_threads_scan_the_files_once(tmp_path, monkeypatch):
    scans = []
    monkeypatch.setattr(
        "modcap.models.backbones.precomputed.RegionFiles", lambda *_: time.sleep(0.05) or scans.append(1) or 1
    )
    backbone = PrecomputedRegions(str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: backbone.files, range(4)))
    assert scans == [1]
