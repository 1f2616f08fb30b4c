"""Time and peak memory of commands on large made-up inputs.

python benchmarks/scale.py captions IMAGES      inspect and evaluate, on five captions for each image
python benchmarks/scale.py scene MODEL_DIR      caption a 20,000 x 20,000 GeoTIFF in tiles
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def measure(*arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "modcap", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"modcap {arguments[0]} failed")
    print(f"{arguments[0]}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB")


def captions(folder: Path, images: str) -> None:
    """Ten words a caption from a Zipf law over 25,000, which repeats fewer n-grams than real captions do."""
    odds, count = 1 / np.arange(1, 25_001), int(images)
    words = np.random.default_rng(0).choice(len(odds), (count, 6, 10), p=odds / odds.sum())
    with (folder / "references.jsonl").open("w") as references, (folder / "said.jsonl").open("w") as said:
        for number, own in enumerate(words):
            first, *rest = (" ".join(f"w{word}" for word in caption) for caption in own)
            print(json.dumps({"image": f"{number}.jpg", "caption": first}), file=said)
            print(json.dumps({"image": f"{number}.jpg", "caption": rest}), file=references)
    measure("inspect", folder / "references.jsonl")
    measure("evaluate", folder / "said.jsonl", folder / "references.jsonl", "--metrics", "BLEU", "ROUGE_L", "CIDEr")


def scene(folder: Path, model: str) -> None:
    import rasterio

    side, rows = 20_000, 250
    strip = np.random.default_rng(0).integers(256, size=(3, rows, side), dtype=np.uint8)
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**25),
        rasterio.open(folder / "scene.tif", "w", "GTiff", side, side, 3, dtype="uint8", **place) as raster,
    ):
        for top in range(0, side, rows):
            raster.write(strip, window=((top, top + rows), (0, side)))
    measure("caption", model, folder / "scene.tif", "--tile", 256, "--output", folder / "scene.geojson")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"captions": captions, "scene": scene}[sys.argv[1]](Path(scratch), sys.argv[2])
