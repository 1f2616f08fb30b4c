import json

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.data.images.picture import Picture
from modcap.data.images.rendering import Rendering
from modcap.inference.tiles import Tiling

rasterio = pytest.importorskip("rasterio")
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


@pytest.fixture(scope="module")
def captioner(trained):
    return Captioner.load(trained)


def test_tiles_overlap(captioner, tmp_path):
    Image.new("RGB", (150, 64), "green").save(tmp_path / "a.png")
    assert [tile.window.left for tile in captioner.tiles(tmp_path / "a.png", 64, overlap=24)] == [0, 40, 80, 86]
    for size, overlap, message in ((64, 64, "between 0 and 63"), (None, 8, "only tiles")):
        with pytest.raises(ModcapError, match=message):
            captioner.tiles(tmp_path / "a.png", size, overlap=overlap)


def test_a_dark_tile_shares_the_scenes_range(captioner, tmp_path, write_raster):
    values = np.full((1, 64, 128), 200, np.uint16)
    values[..., 64:] = 65_535
    write_raster(tmp_path / "a.tif", values)
    expected = captioner.caption([np.full((64, 64), grey, np.uint8) for grey in (1, 255)])
    assert [tile.caption for tile in captioner.tiles(tmp_path / "a.tif", 64)] == expected


def test_a_scene_with_only_empty_tiles_says_why(captioner, tmp_path, write_raster):
    values = np.full((4, 64, 128), 255, np.uint8)
    values[3, 1:] = 0
    write_raster(tmp_path / "a.tif", values)
    (error,) = captioner.tiles(tmp_path / "a.tif", 64)
    assert "every tile was skipped" in str(error)


def test_a_scene_whose_alpha_may_be_near_infrared_is_refused_once(captioner, trained, tmp_path, write_raster):
    values = np.full((4, 64, 128), 99, np.uint8)
    values[3, :, 64:] = 0
    write_raster(tmp_path / "a.tif", values)
    (error,) = captioner.tiles(tmp_path / "a.tif", 64)
    assert "--bands 1,2,3" in str(error)
    land, water = Captioner.load(trained, bands=[1, 2, 3]).tiles(tmp_path / "a.tif", 64)
    assert water.caption.confidence == pytest.approx(land.caption.confidence, abs=1e-4)


def test_a_thin_drawings_tiles_share_its_ground_and_only_blank_ones_are_skipped(tmp_path):
    drawing = Image.new("RGBA", (256, 64))
    drawing.paste("white", (0, 30, 128, 32))
    drawing.paste("red", (130, 30, 160, 32))
    drawing.save(tmp_path / "a.png")
    drawn = Tiling(64).items([tmp_path / "a.png"], Rendering(), lambda key: True)
    whole = Picture(tmp_path / "a.png")
    assert np.array_equal(np.hstack([item.picture.rgb for item in drawn]), np.asarray(whole.rgb)[:, :192])
    assert (whole.rgb.getpixel((0, 0)), whole.valid_share) == ((40, 40, 40), 1)


def test_a_scene_with_further_pages_says_so_once(captioner, tmp_path, capsys):
    page = Image.new("RGB", (128, 64), "green")
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    assert len(list(captioner.tiles(tmp_path / "a.tif", 64))) == 2
    assert capsys.readouterr().err.count("a.tif has further pages") == 1


def test_a_share_of_only_empty_tiles_is_no_error(captioner, tmp_path, write_raster):
    write_raster(tmp_path / "a.tif", np.uint8([0] * 64 + [9] * 64) * np.ones((1, 64, 1), np.uint8), nodata=0)
    assert list(captioner.tiles(tmp_path / "a.tif", 64, skip=lambda scene, window: window.left > 0)) == []


def test_a_damaged_block_costs_only_its_tile(captioner, tmp_path, write_raster):
    noise = np.random.default_rng(0).integers(256, size=(3, 64, 192), dtype=np.uint8)
    write_raster(tmp_path / "a.tif", noise, tiled=True, blockxsize=64, blockysize=64, nodata=0, compress="deflate")
    with rasterio.open(tmp_path / "a.tif") as raster, (tmp_path / "a.tif").open("r+b") as file:
        file.seek(int(raster.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1)))
        file.write(bytes(50))
    error, first, last = captioner.tiles(tmp_path / "a.tif", 64)
    assert (first.window.left, last.window.left) == (64, 128)
    assert "a.tif, the tile at 0,0" in str(error)


def bounds(geometry):
    polygons = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    return sorted((*np.min(ring, axis=0), *np.max(ring, axis=0)) for (ring,) in polygons)


@pytest.mark.parametrize(
    ("crs", "corner", "step", "expected"),
    [
        ("EPSG:4326", (179.5, 10), 1 / 16, [(-180, 9, -179.5, 10), (179.5, 9, 180, 10)]),
        ("EPSG:4326", (200, 10), 1 / 16, [(-160, 9, -159, 10)]),
        ("EPSG:4269", (-180.5, 52), 1 / 16, [(-180, 51, -179.5, 52), (179.5, 51, 180, 52)]),
        ("EPSG:4326", (-180, 90), 22.5, None),
        ("EPSG:3832", (3_283_925, 0), 6957.5, [(-180, -1.007, -179.5, 0), (179.5, -1.007, 180, 0)]),
        ("EPSG:3857", (19_981_849, 0), 6957.5, [(-180, -1, -179.5, 0), (179.5, -1, 180, 0)]),
        ("EPSG:3413", (-160_000, 160_000), 20_000, [(-180, 87.911, 180, 90)]),
        ("EPSG:32633", (9e8, 9e8), 1, None),
        ("EPSG:4326", (500_000, 5_000_000), 1, None),
    ],
)
def test_footprints_are_cut_at_the_antimeridian_or_refused(
    captioner, tmp_path, write_raster, crs, corner, step, expected
):
    write_raster(tmp_path / "a.tif", np.ones((1, 16, 16), np.uint8), corner, (step, -step), crs=crs)
    (tile,) = captioner.tiles(tmp_path / "a.tif", None, need_footprint=True)
    if expected:
        assert np.array(bounds(tile.footprint)) == pytest.approx(np.array(expected), abs=1e-3)
    else:
        assert "a.tif: it lies outside the domain" in str(tile)
        assert [tile.footprint for tile in captioner.tiles(tmp_path / "a.tif", 16)] == [None]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_control_points_place_a_file_and_a_system_alone_does_not(captioner, tmp_path):
    corners = [(row, column) for row in (0, 32) for column in (0, 32)]
    points = [rasterio.control.GroundControlPoint(r, c, -179.5 if c else 179.5, 50 - r / 32) for r, c in corners]
    for name, gcps in (("a.tif", points), ("b.tif", None)):
        with rasterio.open(tmp_path / name, "w", "GTiff", 32, 32, 1, "EPSG:4326", dtype="uint8", gcps=gcps) as file:
            file.write(np.ones((1, 32, 32), np.uint8))
    *tiles, error = captioner.tiles([tmp_path / "a.tif", tmp_path / "b.tif"], 16, need_footprint=True)
    assert bounds(tiles[0].footprint) == [(179.5, 49.5, 180, 50)]
    assert bounds(tiles[3].footprint) == [(-180, 49, -179.5, 49.5)]
    assert "b.tif: it has a coordinate system, but no transform" in str(error)
