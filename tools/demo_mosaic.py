"""Write the files of the guide "I have a GeoTIFF" into the current folder, from generated pictures.

python tools/demo_mosaic.py
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import rasterio
import shapely
from PIL import Image

from modcap.data.datasets.generated import GeneratedScenes

CLASSES = {"H": "harbour", "R": "residential", "A": "airfield", "S": "storage"}
LAYOUT = ("HHRRAA", "HHRRAA", "HSSRRA", "HSSSR.")  # The last tile is a black collar.
TILE, WEST, NORTH, CRS = 100, 500_000, 5_000_000, "EPSG:32633"  # In metres.
EXAMPLES = 5


def write_raster(path: Path, picture: np.ndarray, pixel: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (height, width, _), place = picture.shape, rasterio.Affine(pixel, 0, WEST, 0, -pixel, NORTH)
    with rasterio.open(path, "w", "GTiff", width, height, 3, CRS, place, "uint8") as file:
        file.write(picture.transpose(2, 0, 1))


def write_layer(path: str, field: str, features: list[tuple[str, Any]]) -> None:
    """Write polygons, which are given in tiles from the top left corner, each with its value of one field."""
    values, shapes = zip(*features, strict=True)
    geometries = shapely.to_wkb(shapely.transform(shapes, lambda points: points * [TILE, -TILE] + [WEST, NORTH]))
    pyogrio.raw.write(path, geometries, [np.array(values, object)], [field], geometry_type="Polygon", crs=CRS)


def main(side: int = 200) -> None:
    """``side`` is a tile's, in pixels."""
    if taken := [
        name for name in ("scene.tif", "examples", "east.gpkg", "parcels.gpkg", "labels.gpkg") if Path(name).exists()
    ]:
        raise SystemExit(f"{taken[0]} exists. Run this in an empty folder.")
    pictures = defaultdict(list)
    for record in GeneratedScenes(num_images=80, size=side).read():
        pictures[record.scene].append(np.asarray(Image.open(record.image)))
    for name in CLASSES.values():
        for number in range(EXAMPLES):
            write_raster(Path(f"examples/{name}/{number}.tif"), pictures[name].pop(), TILE / side)
    blank = np.zeros((side, side, 3), np.uint8)
    rows = [np.hstack([pictures[CLASSES[sign]].pop() if sign in CLASSES else blank for sign in row]) for row in LAYOUT]
    write_raster(Path("scene.tif"), np.vstack(rows), TILE / side)

    write_layer("east.gpkg", "name", [("East", shapely.Polygon([(3, 0), (6, 0), (6, 3), (4, 3)]))])
    plots = {"North quay": (0, 0, 2, 1.5), "Tank farm": (1, 2.2, 3, 4), "Terminal": (4, 0, 6, 2)}
    write_layer("parcels.gpkg", "name", [(name, shapely.box(*bounds)) for name, bounds in plots.items()])
    squares = [(CLASSES[LAYOUT[y][x]], shapely.box(x, y, x + 1, y + 1)) for y in (1, 2) for x in range(len(LAYOUT[0]))]
    write_layer("labels.gpkg", "class", squares)


if __name__ == "__main__":
    main()
