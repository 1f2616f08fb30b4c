import io
import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modcap.cli import main
from modcap.inference.writers.tables import JSON, Parquet, print_rows

MODEL = Path(__file__).parents[1] / "formats" / "v1" / "pcsftr"
NOT_UTF8 = os.fsdecode(b"caf\xe9.png")


@pytest.fixture
def photo(tmp_path):
    Image.linear_gradient("L").resize((8, 8)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_json_is_laid_out_as_if_written_at_once(tmp_path):
    rows = [{"image": "é\n.png", "caption": "a", "alternatives": [{"caption": "b"}]}, {"image": "b", "caption": "c"}]
    JSON().write(tmp_path / "a.json", iter(rows))
    assert (tmp_path / "a.json").read_text(encoding="utf-8") == json.dumps(rows, indent=1, ensure_ascii=False) + "\n"


def test_parquet_has_a_row_for_each_caption(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = [{"image": f"{number}.png", "caption": "a", "confidence": 1.0} for number in range(10_001)]
    odd = {"image": NOT_UTF8, "caption": "b", "confidence": 0.5}
    Parquet().write(tmp_path / "a.parquet", iter([*rows, odd | {"alternatives": [{"caption": "c"}]}]))
    odd["image"] = r"caf\udce9.png"
    assert parquet.read_table(tmp_path / "a.parquet").to_pylist() == [*rows, odd, odd | {"caption": "c"}]


def test_a_geopackage_keeps_each_scenes_own_system(cli, tmp_path, write_raster):
    pyogrio = pytest.importorskip("pyogrio")
    for name, crs in (("a", "EPSG:32631"), ("b", "EPSG:32632"), ("c", "EPSG:32631")):
        write_raster(tmp_path / f"{name}.tif", np.ones((3, 16, 24), np.uint8), (500_000, 90), (10, -10), crs=crs)
    command = ["caption", MODEL, tmp_path, "--tile", 16, "--overlap", 12, "--output", tmp_path / "out.gpkg"]
    cli(*command)
    layers = [pyogrio.read_info(tmp_path / "out.gpkg", layer) for layer in ("captions", "captions_2")]
    assert [(layer["crs"], layer["features"]) for layer in layers] == [("EPSG:32631", 6), ("EPSG:32632", 3)]
    bounds = pyogrio.read_bounds(tmp_path / "out.gpkg", "captions_2")[1].T.tolist()
    assert bounds == [[500_000 + left, -70, 500_160 + left, 90] for left in (0, 40, 80)]
    cli(*command)
    (tmp_path / "out.gpkg").write_text("other layers")
    assert "--overwrite" in cli(*command, fails=True).err


def test_standard_output_is_text_on_any_console(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n"))
    print_rows([{"image": f"\x1b[2J\t\n{NOT_UTF8}", "caption": "é 猫"}])
    assert sys.stdout.buffer.getvalue() == rb"\x1b[2J\t\ncaf\udce9.png" + b"\t\xe9 " + rb"\u732b" + b"\n"


def test_a_closed_pipe_ends_the_job_quietly(photo, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        main(["caption", str(MODEL), "--batch-size=1", str(photo), "missing.png"])
    assert capsys.readouterr().err == ""


def test_a_name_that_is_not_utf8_survives_json(cli, photo, tmp_path):
    path = photo.rename(tmp_path / NOT_UTF8)
    cli("caption", MODEL, tmp_path, "--output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_bytes())[0]["image"] == str(path)


def test_writing_keeps_a_link_and_a_mode(cli, photo, tmp_path):
    (tmp_path / "real.txt").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.txt")
    cli("caption", MODEL, photo, "--output", tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert (tmp_path / "real.txt").read_text().startswith("image,caption\n")
    assert stat.S_IMODE((tmp_path / "real.txt").stat().st_mode) == 0o600
