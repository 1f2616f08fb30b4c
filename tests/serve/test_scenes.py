"""The review takes ``modcap caption``'s options for scenes: tiles in metres, an area, and polygons."""

import io
import json
import shlex
from zipfile import ZipFile

import numpy as np
from PIL import Image


def mapped(client):
    return client.get("api/export?format=geojson").json()["features"]


def test_an_analyst_starts_from_a_list_corrects_a_few_tiles_and_the_map_improves(
    start, squares, layer, siglip, tmp_path, cli
):
    names = ["roofs", "forest", "water"]
    (classes := tmp_path / "classes.txt").write_text("\n".join(names))
    area = layer(west=[(10, 10), (290, 10), (290, 290), (10, 290)])
    (client := start(squares.folder, model=f"choose:{classes}", tile="100m", area=area)).captioned()
    cli(
        "caption",
        f"choose:{classes}",
        squares.folder,
        "--tile",
        "100m",
        "--area",
        area,
        "--output",
        tmp_path / "a.geojson",
    )
    places = [
        [(feature["geometry"], feature["properties"]["caption"]) for feature in features]
        for features in (mapped(client), json.loads((tmp_path / "a.geojson").read_text())["features"])
    ]
    assert places[0] == places[1]
    truth, tiles = [names[kind] for kind in squares.kinds[:, :3].ravel()], client.find()
    assert [caption for _, caption in places[0]] != truth
    for tile, caption in zip(tiles[:3], truth, strict=False):
        client.check(tile, caption)
    assert [feature["properties"]["caption"] for feature in mapped(client)] == truth
    assert [tile[2] for tile in client.get(f"api/scenes/{tiles[0]['file']}").json()["tiles"]] == truth
    assert shlex.split(client.get("api/training").json()["commands"][-1])[-4:] == [
        "--area",
        str(area),
        "--tile",
        "100m",
    ]


def test_checks_are_shared_by_the_same_tiles_in_metres_and_in_pixels(serving, squares):
    with serving(squares.folder, model=None, tile="100m") as client:
        client.check(client.find()[5], "roofs")
    with serving(squares.folder, model=None, tile=50) as client:
        assert [item["window"] for item in client.find(show="checked")] == [[50, 50, 50, 50]]


def test_each_polygon_has_its_own_check_picture_and_row_even_if_two_share_a_window(serving, squares, layer, shades):
    rings = {
        "upper": [(0, 0), (200, 0), (200, 100)],
        "lower": [(0, 0), (200, 100), (0, 100)],
        "speck": [(300, 200), (300.5, 200), (300, 200.5)],
        "far": [(9000, 0), (9100, 0), (9100, 100)],
    }
    with serving(squares.folder, model=shades, polygons=layer(**rings)) as client:
        assert client.captioned()["failed"] == 1
        upper, lower, speck = client.find()
        assert (upper["window"] == lower["window"], "too small" in speck["error"]) == (True, True)
        assert "feature 3 (name far): it lies outside" in client.get("api/about").json()["collection"]["note"]
        client.check(lower, "roofs")
        picture = np.asarray(Image.open(io.BytesIO(client.get(f"api/items/{lower['id']}/picture").content)))
        assert picture[45, 5, 0] > 150 > 60 > picture[2, 40, 0]  # Red inside it, and dimmed beside it.
        assert len(ZipFile(io.BytesIO(client.get("api/training/file").content)).namelist()) == 2
        outlines = {tile[0]: tile[4] for tile in client.get(f"api/scenes/{lower['file']}").json()["tiles"]}
        corners = set(map(tuple, outlines[lower["id"]][0]))
        assert corners & {(0, 0), (100, 0), (100, 50), (0, 50)} == {(0, 0), (100, 50), (0, 50)}
    del rings["upper"]  # The others get other ids.
    with serving(squares.folder, model=shades, polygons=layer(**rings)) as client:
        client.captioned()
        (feature,) = mapped(client)
        assert client.get("api/export?format=gpkg").content.startswith(b"SQLite")
    assert feature["properties"] == {
        "image": "a.tif",
        "feature": 0,
        "name": "lower",
        "caption": "roofs",
        "checked": True,
    }
    assert len(feature["geometry"]["coordinates"][0]) == 4
