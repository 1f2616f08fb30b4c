"""Measure what ``--polygons`` and ``--area`` cost in a generated scene of 20,000 x 20,000 pixels.

python benchmarks/maps.py memory FOLDER [--model choose:FILE] [--parcels 1000] [--precision int8]
python benchmarks/maps.py time FOLDER

The scene, of 1.2 GB, is kept in FOLDER. The default model only resizes each picture. That is the hardest case for an
area's share of the time, as a real model's cost falls exactly with the number of tiles.
"""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.warp import transform

from modcap.inference import BACKENDS, Backend, Caption, Key
from modcap.inference.job import Job

SIDE, PIXEL, WEST, NORTH, CRS = 20_000, 0.5, 500_000, 5_000_000, "EPSG:32633"


@BACKENDS.register_module("resize")
class Resize(Backend):
    def identity(self) -> str:
        return "resize"

    def caption(self, pictures: Mapping[Key, Any], options: Any) -> dict[Key, Caption]:
        return {
            key: Caption(f"shade {image.resize((224, 224)).getpixel((0, 0))[0] // 32}")
            for key, image in pictures.items()
        }


def scene(folder: Path) -> Path:
    if not (path := folder / "scene.tif").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows = np.random.default_rng(0).integers(1, 255, (3, 512, SIDE), np.uint8)
        place = rasterio.Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH)
        with (
            rasterio.Env(GDAL_CACHEMAX=64 * 2**20),
            rasterio.open(path, "w", "GTiff", SIDE, SIDE, 3, CRS, place, "uint8", tiled=True) as file,
        ):
            for top in range(0, SIDE, 512):
                file.write(rows[:, : SIDE - top], window=((top, min(SIDE, top + 512)), (0, SIDE)))
    return path


def layer(path: Path, shapes: list[Any]) -> Path:
    """Write polygons, which are given in the scene's pixels, in degrees."""

    def in_degrees(points: np.ndarray) -> np.ndarray:
        return np.column_stack(transform(CRS, "EPSG:4326", *(points * [PIXEL, -PIXEL] + [WEST, NORTH]).T))

    path.unlink(missing_ok=True)
    geometries = shapely.to_wkb(shapely.transform(shapes, in_degrees))
    pyogrio.raw.write(str(path), geometries, [], [], geometry_type="Polygon", crs="EPSG:4326")
    return path


def memory(folder: Path, model: str, count: int, precision: str) -> None:
    """Caption parcels of 100 to 600 pixels across, at any angle and all over the scene, in a process of their own."""
    draw, raster, output = np.random.default_rng(0), scene(folder), folder / "captions.gpkg"
    middles = draw.permutation(list(product(range(310, SIDE - 300, 610), repeat=2)))[:count]
    shapes = [
        shapely.multipoints(middle + draw.uniform(-1, 1, (12, 2)) * draw.uniform(70, 300)).convex_hull
        for middle in middles
    ]
    command = [sys.executable, "-m", "modcap", "caption", model, raster, "--plugin", __file__, "--overwrite"]
    command += ["--polygons", layer(folder / "parcels.gpkg", shapes), "--output", output, "--precision", precision]
    subprocess.run(list(map(str, command)), check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    captioned = pyogrio.read_info(output, "captions")["features"]
    print(f"{captioned} parcels with {model} in {precision}: at most {peak:.2f} GB")


def timing(folder: Path) -> None:
    raster, area = scene(folder), layer(folder / "area.gpkg", [shapely.box(7000, 7000, 9000, 9000)])

    def seconds(**where: Any) -> float:
        start = time.perf_counter()
        Job("resize:", [str(raster)], tile="100m", output=folder / "tiles.gpkg", overwrite=True, **where).run()
        return time.perf_counter() - start

    seconds(area=area)  # It pays for the imports.
    part, whole = median(seconds(area=area) for _ in range(3)), seconds()
    print(f"The whole scene: {whole:.1f} s. A hundredth of it: {part:.2f} s, which is 1/{whole / part:.0f} of that.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="resize:")
    parser.add_argument("--parcels", type=int, default=1000)
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    if given.what == "memory":
        memory(given.folder, given.model, given.parcels, given.precision)
    else:
        timing(given.folder)


if __name__ == "__main__":
    main()
