"""Tiles in metres, areas, polygons and collars. Places are checked by arithmetic that uses no projection library."""

import csv
import json
import math
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from modcap import Captioner, ModcapError
from modcap.data.images.parcels import isolated
from modcap.data.images.rasters import RasterReader
from modcap.inference import BACKENDS, Backend, Caption

rasterio, pyogrio, shapely = map(pytest.importorskip, ("rasterio", "pyogrio", "shapely"))

RADIUS = 6_378_137  # Of WGS 84's equator, and of Web Mercator's sphere.
MERCATOR, WEST, NORTH = "EPSG:3857", 1000, 2000  # So near the equator, its metres are true within 1 %.
COLOURS = ("red", "green", "blue")


class Colours(Backend):
    """Names every colour that leads in some pixel."""

    gives_confidence = True

    def identity(self):
        return "colours"

    def caption(self, pictures, options):
        leading = {key: np.unique(np.argmax(picture, axis=2)) for key, picture in pictures.items()}
        return {key: Caption(" ".join(COLOURS[n] for n in own), 1 / len(own)) for key, own in leading.items()}


@pytest.fixture(autouse=True)
def _colours_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKENDS.imported_parts(), "toy", Colours)


def painted(leading):
    """Gives ``(3, height, width)``, in which each pixel's ``leading`` band is the brightest."""
    return np.where(np.arange(3)[:, None, None] == leading, 200, 50).astype(np.uint8)


@pytest.fixture
def scene(write_raster):
    """256 x 256 pixels of 1 m: red above the diagonal from the top left, and green below it."""
    write_raster("scene.tif", painted(np.tri(256, dtype=int)), (WEST, NORTH), (1, -1), crs=MERCATOR, tiled=True)
    return "scene.tif"


def in_metres(shape):
    return shapely.transform(shape, lambda points: points * [1, -1] + [WEST, NORTH])


def to_degrees(points):
    x, y = np.transpose(points) / RADIUS
    return np.degrees([x, 2 * np.arctan(np.exp(y)) - np.pi / 2]).T


def in_degrees(shape):
    return shapely.transform(in_metres(shape), to_degrees)


def write_layer(path, shapes, crs="EPSG:4326", fields=None, **options):
    fields = {name: np.ma.array(values) for name, values in (fields or {}).items()}
    columns, masks = [c.data for c in fields.values()], [np.ma.getmaskarray(c) for c in fields.values()]
    options = {"geometry_type": "Unknown", "crs": crs} | options
    pyogrio.raw.write(str(path), shapely.to_wkb(shapes), columns, list(fields), masks, **options)
    return path


def tiles(*arguments, ground_size=None, **options):
    backend = Colours()
    backend.ground_size = ground_size
    return list(Captioner(backend).tiles(*arguments, **options))


def corners(found):
    return [tile.window[:2] for tile in found]


def sides_in_metres(footprint):
    """Measures a ring's edges on the WGS 84 ellipsoid, by its two radii of curvature."""
    ring = np.radians(footprint["coordinates"][0])
    latitude, squared = ring[:, 1].mean(), 0.00669438
    across = RADIUS / math.sqrt(1 - squared * math.sin(latitude) ** 2)
    along = across**3 * (1 - squared) / RADIUS**2
    return np.linalg.norm(np.diff(ring, axis=0) * [across * math.cos(latitude), along], axis=1)


@pytest.mark.parametrize(
    ("crs", "corner", "step", "pixels"),
    [
        ("EPSG:32633", (500_000, 5_000_000), 2, (50, 50)),
        ("EPSG:2263", (1_000_000, 200_000), 4, (82, 82)),  # In US survey feet.
        ("EPSG:4326", (10, 60), 2e-5, (90, 45)),
        (MERCATOR, (0, 8_399_738), 2, (100, 100)),  # At 60 degrees north, its metres are half as long.
    ],
)
def test_a_tile_of_100_metres_is_that_on_the_ground(write_raster, crs, corner, step, pixels):
    write_raster("a.tif", painted(np.zeros((200, 200))), corner, (step, -step), crs=crs)
    found = tiles("a.tif", "100m")
    assert {tile.window[2:] for tile in found} == {pixels}
    assert sides_in_metres(found[0].footprint) == pytest.approx([100] * 4, rel=0.01)
    assert corners(tiles("a.tif", "0.1 KM")) == corners(tiles("a.tif", "328ft")) == corners(found)
    assert tiles("a.tif", "100m", overlap="50m")[1].window.left == pytest.approx(pixels[0] / 2, abs=0.5)


def test_tiles_keep_their_ground_size_from_the_equator_to_the_north(write_raster):
    write_raster("a.tif", painted(np.zeros((1200, 100))), (0, 60), (0.05, -0.05), crs="EPSG:4326")
    found = tiles("a.tif", "100km")
    assert [sides_in_metres(tile.footprint).mean() for tile in found] == pytest.approx([1e5] * len(found), rel=0.06)
    assert shapely.union_all([shapely.Polygon(tile.window.ring()) for tile in found]).area == 1200 * 100


@pytest.mark.parametrize(
    ("size", "message"), [("10m", "between 16m and 4"), ("100 yards", "100m, 0.5km or 300ft"), (2.5, "as 256")]
)
def test_a_size_that_cannot_be_cut_says_what_can(scene, size, message):
    with pytest.raises(ModcapError, match=message):
        raise tiles(scene, size)[0]


def test_metres_need_a_place_on_the_ground():
    Image.new("RGB", (64, 64), "red").save("a.png")
    assert "Give the tiles in pixels" in str(tiles("a.png", "100m")[0])


def test_a_models_ground_size_is_its_default(scene):
    Image.new("RGB", (300, 256), "red").save("a.png")
    assert {tile.window[2:] for tile in tiles(scene, ground_size=64)} == {(64, 64)}
    assert [tile.window[2:] for tile in tiles(scene, ground_size=200)] == [(256, 256)]
    assert len(tiles(scene, 128, ground_size=64)) == 4
    assert corners(tiles("a.png", ground_size=64)) == [(0, 0), (44, 0)]


def test_a_rotated_scene_has_its_footprints_areas_and_parcels_in_place():
    cos, sin = 2 * math.cos(math.radians(30)), 2 * math.sin(math.radians(30))
    transform = rasterio.Affine(cos, sin, WEST, sin, -cos, NORTH)
    with rasterio.open("a.tif", "w", "GTiff", 150, 100, 3, MERCATOR, transform, "uint8") as file:
        file.write(painted(np.broadcast_to(np.arange(150) // 50, (100, 150))))

    def on_the_ground(shape):
        return shapely.transform(shape, lambda points: points @ [[cos, sin], [sin, -cos]] + [WEST, NORTH])

    found = tiles("a.tif", "100m")
    assert [tile.caption.text for tile in found] == [*COLOURS, *COLOURS]
    for tile in found:
        expected = on_the_ground(shapely.Polygon(tile.window.ring()))
        assert shapely.geometry.shape(tile.outline).hausdorff_distance(expected) < 1e-6
        assert shapely.geometry.shape(tile.footprint).hausdorff_distance(shapely.transform(expected, to_degrees)) < 1e-8
    layer = write_layer("a.geojson", [shapely.transform(on_the_ground(shapely.box(55, 30, 95, 70)), to_degrees)])
    assert corners(tiles("a.tif", "100m", area=layer)) == [(50, 0), (50, 50)]
    (parcel,) = tiles("a.tif", polygons=layer)
    assert (parcel.window, parcel.caption.text) == ((55, 30, 40, 40), "green")


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp", "a.fgb"])
@pytest.mark.parametrize(("crs", "place"), [("EPSG:4326", in_degrees), (MERCATOR, in_metres)])
def test_an_area_keeps_the_tiles_that_it_reaches_into(scene, name, crs, place):
    one_tile, ring = shapely.box(0, 0, 32, 32), shapely.box(140, 140, 220, 220) - shapely.box(150, 150, 200, 200)
    found = tiles(scene, 32, area=write_layer(name, place([one_tile, ring]), crs))
    around = [(left, top) for top in (128, 160, 192) for left in (128, 160, 192) if (left, top) != (160, 160)]
    assert corners(found) == [(0, 0), *around]


def test_an_area_may_be_far_larger_than_the_scenes_system(write_raster):
    write_raster("a.tif", painted(np.zeros((64, 64))), (500_000, 5_000_000), crs="EPSG:32633")
    assert len(tiles("a.tif", 32, area=write_layer("a.geojson", [shapely.box(-180, -90, 180, 90)]))) == 4


def test_a_local_area_picks_from_polygons_all_over_the_world(write_raster):
    write_raster("a.tif", painted(np.zeros((64, 64))), (500_000, 128), crs="EPSG:32631")
    world = write_layer("a.gpkg", [shapely.box(x, y, x + 1e-3, y + 1e-3) for x, y in ((-170, -60), (3, 0), (170, 70))])
    here, there = (shapely.box(left, 0, left + 50, 50) for left in (500_000, 600_000))
    (tile,) = tiles("a.tif", polygons=world, area=write_layer("here.gpkg", [here], "EPSG:32631"))
    assert tile.feature == 2
    (error,) = tiles(
        "a.tif",
        polygons=world,
        area=write_layer("edge.gpkg", [shapely.box(500_120, 0, 500_128, 50), there], "EPSG:32631"),
    )
    assert "no feature touches" in str(error)


def test_polygons_follow_a_scene_that_is_stored_on_its_side(scene):
    upright = tiles(scene, polygons=write_layer("a.gpkg", [in_degrees(shapely.box(100, 0, 160, 40))]))[0]
    with Image.open(scene) as image:
        tags = {number: value for number, value in image.tag_v2.items() if number > 33_000} | {274: 6}
        Image.fromarray(np.asarray(image)).save("turned.tif", tiffinfo=tags)
    (turned,) = tiles("turned.tif", polygons="a.gpkg")
    assert (upright.window, turned.window, turned.caption.text) == ((100, 0, 60, 40), (216, 100, 40, 60), "red")


def test_an_area_is_found_across_the_antimeridian(write_raster):
    write_raster("a.tif", painted(np.zeros((16, 32))), (179, 10), (1 / 16, -1 / 16), crs="EPSG:4326")
    assert corners(tiles("a.tif", 16, area=write_layer("a.geojson", [shapely.box(-179.8, 9.2, -179.2, 9.8)]))) == [
        (16, 0)
    ]


def test_an_area_names_its_features_that_are_elsewhere(scene, capsys):
    near, far = in_degrees(shapely.box(0, 0, 9, 9)), shapely.box(100, 40, 101, 41)
    assert len(tiles(scene, 32, area=write_layer("a.geojson", [near, far]))) == 1
    assert "a.geojson, feature 1: it lies outside every scene" in capsys.readouterr().err
    with pytest.raises(ModcapError, match=r"no polygon of b\.geojson lies in a scene"):
        tiles(scene, 32, area=write_layer("b.geojson", [far]))


@pytest.mark.parametrize("option", ["area", "polygons"])
def test_only_the_needed_windows_are_read(write_raster, monkeypatch, option):
    write_raster("a.tif", painted(np.zeros((512, 512))), (WEST, NORTH), (1, -1), crs=MERCATOR, nodata=0)
    windows, read = [], RasterReader._colours
    monkeypatch.setattr(RasterReader, "_colours", lambda *given: windows.append(given[2]) or read(*given))
    tiles("a.tif", 64, **{option: write_layer("a.geojson", [in_degrees(shapely.box(64, 128, 128, 192))])})
    assert [window for window in windows if window.width] == [(64, 128, 64, 64)]


@pytest.mark.parametrize(("layout", "rows"), [({"tiled": True}, 2 * 256), ({"blockysize": 4}, 32 + 2 * 4)])
def test_gdal_keeps_only_the_rows_that_tiles_share(write_raster, monkeypatch, layout, rows):
    write_raster("a.tif", painted(np.zeros((64, 600))), crs=MERCATOR, nodata=0, **layout)
    limits, read = set(), rasterio.DatasetReader.read

    def noting_the_limit(raster, bands, window):
        if window[0] != (0, 0):
            limits.add(rasterio.env.get_gdal_config("GDAL_CACHEMAX"))
        return read(raster, bands, window=window)

    monkeypatch.setattr("modcap.data.images.rasters._LEAST_CACHE_BYTES", 0)
    monkeypatch.setattr(rasterio.DatasetReader, "read", noting_the_limit)
    tiles("a.tif", 32)
    assert limits == {rows * 600 * 3}


def test_a_parcel_is_seen_without_its_neighbours(scene):
    above, below = (
        shapely.Polygon([(12, 10), (200, 10), (200, 198)]),
        shapely.Polygon([(10, 12), (10, 200), (198, 200)]),
    )
    found = tiles(scene, polygons=write_layer("a.gpkg", in_degrees([above, below, shapely.box(10, 10, 200, 200)])))
    assert {tile.feature: tile.caption.text for tile in found} == {1: "red", 2: "green", 3: "red green"}


def test_a_parcels_picture_is_square_on_the_ground_and_keeps_its_own_pixels():
    inside = np.abs(np.subtract(*np.indices((40, 40)))) < 4
    values = np.where(inside[..., None], np.random.default_rng(0).integers(100, 111, (40, 40, 3)), 0)
    picture = isolated(values, inside, (1, 2))
    assert picture.shape == (40, 80, 3)
    assert np.array_equal(picture[:, 20:60][inside], values[inside])
    assert picture[:, 20:60][~inside] == pytest.approx(105, abs=1) and (picture[:, :20] == picture[0, 0]).all()


@pytest.mark.parametrize(
    ("shape", "size", "reason"),
    [
        (None, None, "it is empty"),
        (shapely.Polygon(), None, "it is empty"),
        (shapely.Point(5, 5), None, "it is a Point"),
        (shapely.box(300, 0, 400, 100), None, "it lies outside every scene"),
        (shapely.box(231, 0, 331, 100), None, "only 25% of it lies in the scene"),
        (shapely.box(0, 0, 10, 10), None, "it is too small to judge, at 100 pixels"),
        (shapely.box(0, 0, 250, 2), None, "it is too narrow"),
        (shapely.box(0, 0, 20, 20), "100m", "far smaller than the tiles of 100 m"),
        (shapely.box(0, 0, 250, 250), "50m", "far larger than the tiles of 50 m"),
    ],
)
def test_a_feature_that_cannot_be_judged_is_named(scene, shape, size, reason):
    shapes = in_degrees([shapely.box(100, 0, 160, 60), shape])
    layer = write_layer("a.gpkg", shapes, fields={"name": np.array(["Good", "Odd"], object)})
    found = tiles(scene, size, polygons=layer)
    (error,) = (each for each in found if isinstance(each, ModcapError))
    assert len(found) == 2
    assert str(error).startswith("a.gpkg, feature 2 (name Odd): ") and reason in str(error)


def test_a_feature_gets_one_caption_from_the_scene_that_shows_it(write_raster):
    values = painted(np.zeros((64, 128)))
    values[..., 64:] = 0  # A collar, over which the second scene lies.
    write_raster("a.tif", values, (WEST, NORTH), (1, -1), crs=MERCATOR)
    write_raster("b.tif", painted(np.ones((64, 128))), (WEST + 64, NORTH), (1, -1), crs=MERCATOR)
    layer = write_layer("a.gpkg", in_degrees([shapely.box(left, 0, left + 50, 50) for left in (0, 70, 130)]))
    found = [(tile.feature, tile.scene.name, tile.caption.text) for tile in tiles(["a.tif", "b.tif"], polygons=layer)]
    assert found == [(1, "a.tif", "red"), (2, "b.tif", "green"), (3, "b.tif", "green")]
    assert "only 0% of it lies on pixels that have data" in str(tiles("a.tif", polygons=layer)[1])


def test_an_area_keeps_the_features_that_it_reaches_into(scene):
    squares = in_degrees([shapely.box(left, 0, left + 50, 50) for left in (0, 50, 100, 900)])
    area = write_layer("area.gpkg", [in_metres(shapely.box(0, 0, 100, 20))], MERCATOR)
    assert [tile.feature for tile in tiles(scene, polygons=write_layer("a.gpkg", squares), area=area)] == [1, 2]


def test_a_polygon_that_crosses_itself_is_captioned_and_keeps_its_geometry(scene):
    bow = in_metres(shapely.Polygon([(100, 0), (200, 60), (200, 0), (100, 60)]))
    (tile,) = tiles(scene, polygons=write_layer("a.gpkg", [bow], MERCATOR))
    assert (tile.caption.text, tile.outline) == ("red", bow.__geo_interface__)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_a_layer_that_is_ambiguous_is_refused_with_the_cure(scene):
    square = shapely.box(100, 0, 160, 60)
    write_layer("two.gpkg", [in_degrees(square)], layer="fields")
    write_layer("two.gpkg", [shapely.Point(0, 0)], layer="wells", geometry_type="Point")
    assert len(tiles(scene, polygons="two.gpkg")) == 1
    write_layer("two.gpkg", in_degrees([square, square]), layer="plots")
    assert len(tiles(scene, polygons="two.gpkg:plots")) == 2
    refusals = {
        "two.gpkg": "Name one, as in two.gpkg:fields",
        "two.gpkg:plot": "Did you mean plots",
        "two.gpkg:wells": "has no polygons: feature 1: it is a Point",
        "missing.gpkg": "does not exist",
        scene: "cannot be read as polygons",
        write_layer("bare.shp", [in_metres(square)], None): "has no coordinate system",
        write_layer("metres.geojson", [in_metres(square)]): "is said to be in degrees",
    }
    for name, message in refusals.items():
        with pytest.raises(ModcapError, match=message):
            tiles(scene, polygons=name)


@pytest.mark.parametrize(("kind", "fill"), [("uint8", 0), ("uint8", 255), ("uint16", 0), ("float32", -9999)])
def test_a_blank_collar_gets_no_captions_and_dark_water_does(write_raster, kind, fill):
    values = np.random.default_rng(0).integers(1, 5, (3, 32, 96)).astype(kind)  # The stretch shows these as black.
    values[..., :34], values[..., 64:] = fill, 200
    write_raster("a.tif", values, crs=MERCATOR)
    found = Captioner.load("toy:", stretch=(10, 250)).tiles("a.tif", 32)
    assert corners(found) == [(32, 0), (64, 0)]


@pytest.fixture
def parcels():
    """Two features in one window, with fields of each kind, nulls, and names that modcap and QGIS also use."""
    above, below = (
        shapely.Polygon([(12, 10), (200, 10), (200, 198)]),
        shapely.Polygon([(10, 12), (10, 200), (198, 200)]),
    )
    shapes = in_degrees([shapely.MultiPolygon([above - shapely.box(150, 20, 160, 30)]), below, None])
    fields = {
        "Caption": np.array(["=mine", None, None], object),
        "left": np.ma.array([7, 7, 7], mask=[True, False, False]),
        "hectares": [1.5, 2.0, 0],
        "sown": np.ma.array([True, True, True], mask=[False, True, False]),
    }
    write_layer("parcels.gpkg", shapes, fields=fields)
    return shapes


def read_back(path):
    if path.endswith(".gpkg"):
        with closing(sqlite3.connect(path)) as database:
            database.row_factory = sqlite3.Row
            rows = list(map(dict, database.execute("SELECT * FROM captions")))
        return rows, shapely.from_wkb(pyogrio.raw.read(path, layer="captions")[2])
    features = json.loads(Path(path).read_text())["features"]
    return [each["properties"] for each in features], [shapely.geometry.shape(each["geometry"]) for each in features]


@pytest.mark.parametrize("output", ["out.gpkg", "out.geojson"])
def test_each_feature_keeps_its_geometry_and_fields(cli, scene, parcels, output):
    result = cli("caption", "toy:", scene, "--polygons", "parcels.gpkg", "--output", output, fails=True)
    assert "parcels.gpkg, feature 3 (left 7): it is empty" in result.err
    rows, shapes = read_back(output)
    names = ["feature", "source_Caption", "left", "hectares", "sown", "caption"]
    expected = [[1, "=mine", None, 1.5, True, "red"], [2, None, 7, 2.0, None, "green"]]
    assert [[row[name] for name in names] for row in rows] == expected
    assert type(rows[1]["left"]) is int
    assert shapely.equals(shapes, parcels[:2]).all()


@pytest.fixture
def dated():
    """Two features with dates, a time that has a zone, fields that are still empty, and a number of 19 digits."""
    fields = {
        "image": np.array(["1890-05-01", "NaT"], "datetime64[D]"),
        "seen": np.array(["NaT", "2024-05-01T01:02:03.5"], "datetime64[ms]"),
        "noted": np.array(["2024-05-01T01:02:03", "NaT"], "datetime64[ms]"),
        "cut": np.array(["NaT", "NaT"], "datetime64[D]"),
        "trees": np.ma.masked_all(2, "int32"),
        "number": np.ma.array([0, 2**60 + 1], mask=[True, False]),
    }
    two_hours_east = {"seen": np.array([108, 108])}
    shapes = in_degrees([shapely.box(left, 0, left + 50, 50) for left in (0, 100)])
    return write_layer("dated.gpkg", shapes, fields=fields, gdal_tz_offsets=two_hours_east)


def test_a_geopackage_keeps_the_type_of_each_field(cli, scene, dated):
    for resume in ([], ["--resume"]):
        cli("caption", "toy:", scene, "--polygons", dated, "--output", "out.gpkg", *resume)
        with closing(sqlite3.connect("out.gpkg")) as database:
            types = dict(database.execute("SELECT name, type FROM pragma_table_info('captions')"))
        rows, _ = read_back("out.gpkg")
        expected = {
            "source_image": ("DATE", "1890-05-01", None),
            "seen": ("DATETIME", None, "2024-04-30T23:02:03.500Z"),
            "noted": ("DATETIME", "2024-05-01T01:02:03", None),
            "cut": ("DATE", None, None),
            "trees": ("MEDIUMINT", None, None),
            "number": ("INTEGER", None, 2**60 + 1),
        }
        assert {name: (types[name], rows[0][name], rows[1][name]) for name in expected} == expected


def test_parquet_keeps_the_type_of_each_field(cli, scene, dated):
    parquet = pytest.importorskip("pyarrow.parquet")
    cli("caption", "toy:", scene, "--polygons", dated, "--output", "out.parquet")
    table = parquet.read_table("out.parquet")
    expected = {
        "source_image": [date(1890, 5, 1), None],
        "seen": [None, datetime(2024, 4, 30, 23, 2, 3, 500_000, UTC)],
        "noted": [datetime.fromisoformat("2024-05-01T01:02:03"), None],
        "number": [None, 2**60 + 1],
    }
    assert table.select(list(expected)).to_pydict() == expected
    assert [str(table[name].type) for name in ("cut", "trees")] == ["date32[day]", "int32"]


def test_features_that_share_an_id_each_get_their_caption(cli, scene):
    shapes = in_degrees([shapely.box(100, 0, 160, 60), shapely.box(0, 100, 60, 160), shapely.box(0, 180, 60, 240)])
    features = [
        {"type": "Feature", "id": 1, "properties": {"number": number}, "geometry": shape.__geo_interface__}
        for shape, number in zip(shapes, [2**60 + 3, None, 2**60 + 1], strict=True)
    ]
    Path("a.geojsonl").write_text("\n".join(map(json.dumps, features)))
    cli("caption", "toy:", scene, "--polygons", "a.geojsonl", "--output", "out.geojson")
    found = [(row["number"], row["caption"]) for row in read_back("out.geojson")[0]]
    assert found == [(2**60 + 3, "red"), (None, "green"), (2**60 + 1, "green")]


@pytest.mark.parametrize("option", ["--area", "--polygons"])
def test_an_empty_polygon_costs_a_job_only_that_feature(cli, scene, option):
    layer = write_layer("a.gpkg", [in_degrees(shapely.box(100, 0, 160, 60)), shapely.Polygon()])
    result = cli("caption", "toy:", scene, option, layer, "--output", "out.gpkg", fails=option == "--polygons")
    assert "a.gpkg, feature 2: it is empty" in result.err
    assert len(read_back("out.gpkg")[0]) == 1


def test_features_resume_and_their_file_is_never_replaced(cli, scene, parcels, monkeypatch):
    monkeypatch.setattr(
        "modcap.inference.journal.picture_digest", lambda path: pytest.fail("The whole scene was read.")
    )
    command = ["caption", "toy:", scene, "--polygons", "parcels.gpkg", "--output"]
    cli(*command, "out.csv", fails=True)
    again = cli(*command, "out.csv", "--resume", fails=True).err
    assert "2 features are captioned already" in again and "Captioned" not in again
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [(row["source_Caption"], row["caption"]) for row in csv.DictReader(file)] == [
            ("'=mine", "red"),
            ("", "green"),
        ]
    assert "is also an input" in cli(*command, "parcels.gpkg", "--overwrite", fails=True).err
    Path("copy.tif").write_bytes(Path(scene).read_bytes())
    assert "the scenes of that" in cli(*command[:2], "copy.tif", *command[2:], "out.csv", "--resume", fails=True).err
    Path("parcels.gpkg").unlink()
    write_layer("parcels.gpkg", parcels[::-1])
    assert "started with --polygons parcels.gpkg" in cli(*command, "out.csv", "--resume", fails=True).err


def test_a_job_cuts_only_large_rasters_to_the_models_ground_size(cli, scene, monkeypatch):
    monkeypatch.setattr(Colours, "ground_size", 128)
    result = cli("caption", "toy:", scene)
    assert len(result.out.splitlines()) == 4 and "tiles of 128 m" in result.err
    assert cli("caption", "toy:", scene, "--tile", "whole").out == "scene.tif\tred green\n"
    monkeypatch.setattr(Colours, "ground_size", 200)
    assert cli("caption", "toy:", scene).out == "scene.tif\tred green\n"


def style_of(path):
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT styleQML FROM layer_styles WHERE f_table_name = 'captions' AND useAsDefault"
        return ElementTree.fromstring(database.execute(query).fetchone()[0]).find("renderer-v2")


def test_the_style_and_the_preview_give_each_caption_one_colour(cli, scene):
    cli("caption", "toy:", scene, "--tile", 128, "--output", "out.gpkg")
    cli("caption", "toy:", scene, "--tile", 128, "--output", "out.gpkg", "--resume", "--preview", "out.png")
    style = style_of("out.gpkg")
    assert (style.get("type"), style.get("attr")) == ("categorizedSymbol", "caption")
    colours = {}
    for category in style.iter("category"):
        option = style.find(f"symbols/symbol[@name='{category.get('symbol')}']//Option[@name='color']")
        colours[category.get("value")] = np.array(option.get("value").split(",")[:3], int)
    assert list(colours) == ["green", "red", "red green"]
    picture = Image.open("out.png").convert("RGB")
    for caption, (x, y), grey in (("red", (0.7, 0.2), 95), ("green", (0.2, 0.8), 138)):
        drawn = picture.getpixel((x * picture.height, y * picture.height))
        assert drawn == pytest.approx(0.6 * colours[caption] + 0.4 * grey, abs=3)


def test_a_preview_shows_the_features_that_were_captioned_and_replaces_nobodys_file(cli, scene, parcels):
    Path("mine.png").write_text("Mine.")
    assert "not written by modcap" in cli("caption", "toy:", scene, "--preview", "mine.png", fails=True).err
    cli("caption", "toy:", scene, "--polygons", "parcels.gpkg", "--preview", "out.png", fails=True)
    picture = Image.open("out.png").convert("RGB")
    above, below = (picture.getpixel((x * picture.height, y * picture.height)) for x, y in ((0.6, 0.3), (0.2, 0.8)))
    assert (np.argmax(above), np.argmax(below)) == (0, 2)  # Orange and blue.
    tiles(scene, polygons="parcels.gpkg", preview="api.png")
    assert Path("api.png").read_bytes() == Path("out.png").read_bytes()
