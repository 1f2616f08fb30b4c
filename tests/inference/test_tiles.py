import json

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner

pytest.importorskip("rasterio")
# On the equator, UTM zone 31 has its easting of 500,000 m at 3 degrees east, where a degree is about 111 km.
UTM = dict(crs="EPSG:32631", corner=(500_000, 0), step=(10, -10))


def features(path):
    return json.loads(path.read_text())["features"]


def test_a_scene_is_captioned_in_tiles_with_their_places(cli, trained, scenes, tmp_path, write_raster):
    pictures = [np.asarray(Image.open(record.image)) for record in scenes.test[:3]]
    mosaic = np.vstack([np.hstack(pictures[:2]), np.hstack([pictures[2], 0 * pictures[2]])])
    write_raster(tmp_path / "scene.tif", mosaic.transpose(2, 0, 1), nodata=0, **UTM)
    cli("caption", trained, tmp_path / "scene.tif", "--tile", 64, "--output", tmp_path / "scene.geojson")

    found, alone = features(tmp_path / "scene.geojson"), Captioner.load(trained).caption(pictures)
    assert [(f["properties"]["left"], f["properties"]["top"]) for f in found] == [(0, 0), (64, 0), (0, 64)]
    assert [f["properties"]["caption"] for f in found] == [caption.text for caption in alone]
    assert [f["properties"]["confidence"] for f in found] == pytest.approx([c.confidence for c in alone], abs=1e-3)
    east, south = 3 + 640 / 111_275, -640 / 110_530
    expected = [[3, 0], [3, south], [east, south], [east, 0], [3, 0]]
    assert np.array(found[0]["geometry"]["coordinates"][0]) == pytest.approx(np.array(expected), abs=1e-6)


def test_the_last_tiles_move_inwards_in_a_plain_image(cli, trained, tmp_path):
    Image.new("RGB", (100, 40), "green").save(tmp_path / "a.png")
    rows = cli("caption", trained, tmp_path / "a.png", "--tile", 64).out.splitlines()
    assert [row.split("\t")[1:5] for row in rows] == [["0", "0", "64", "40"], ["36", "0", "64", "40"]]


def test_a_folder_has_one_footprint_a_file_in_any_system(cli, trained, tmp_path, write_raster):
    pixels = np.full((3, 8, 8), 99, np.uint8)
    write_raster(tmp_path / "a.tif", pixels, **UTM)
    write_raster(tmp_path / "b.tif", pixels, crs="EPSG:4326", corner=(10, 50), step=(0.125, 0.125))
    Image.new("RGB", (8, 8)).save(tmp_path / "c.png")
    result = cli("caption", trained, tmp_path, "--output", tmp_path / "out.geojson", fails=True)
    assert "c.png: it has no coordinate system" in result.err
    first, second = (feature["geometry"]["coordinates"][0] for feature in features(tmp_path / "out.geojson"))
    assert first[0] == pytest.approx([3, 0])
    assert second == [[10, 50], [11, 50], [11, 51], [10, 51], [10, 50]]
