"""Time and peak memory of commands on large made-up inputs.

python benchmarks/scale.py captions IMAGES      inspect and evaluate, on five captions for each image
python benchmarks/scale.py scene MODEL_DIR      caption a 20,000 x 20,000 GeoTIFF in tiles
python benchmarks/scale.py growth IMAGES        extract, train and caption, on this many images and ten times as many
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def measure(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "modcap", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(f"{label}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB", flush=True)


def captions(folder: Path, images: str) -> None:
    """Ten words a caption from a Zipf law over 25,000, which repeats fewer n-grams than real captions do."""
    odds, count = 1 / np.arange(1, 25_001), int(images)
    words = np.random.default_rng(0).choice(len(odds), (count, 6, 10), p=odds / odds.sum())
    with (folder / "references.jsonl").open("w") as references, (folder / "said.jsonl").open("w") as said:
        for number, own in enumerate(words):
            first, *rest = (" ".join(f"w{word}" for word in caption) for caption in own)
            print(json.dumps({"image": f"{number}.jpg", "caption": first}), file=said)
            print(json.dumps({"image": f"{number}.jpg", "caption": rest}), file=references)
    measure("inspect", "inspect", folder / "references.jsonl")
    files = folder / "said.jsonl", folder / "references.jsonl"
    measure("evaluate", "evaluate", *files, "--metrics", "BLEU", "ROUGE_L", "CIDEr")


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
    measure("scene", "caption", model, folder / "scene.tif", "--tile", 256, "--output", folder / "scene.geojson")


def growth(folder: Path, images: str) -> None:
    """The demo on a frozen backbone with wide features: 25 kB an image, which would show if they piled up."""
    os.environ["MODCAP_CACHE"] = str(folder)
    frozen = ["model.train_backbone=False", "augmentation=[]", "init_from.backbone=None"]
    frozen += ["model.backbone.image_size=64", "model.backbone.options.channels=[8,8,8,192]"]
    frozen += ["model.backbone.options.output_stride=8", "model.encoder.num_layers=0", "train_cfg.max_epochs=1"]
    for count in (int(images), 10 * int(images)):
        draw = f"from modcap.data.generated import GeneratedScenes as G; G({count}, 64).read()"
        subprocess.run([sys.executable, "-c", draw], check=True)  # Here, torch would add to each child's peak.
        train = ["train", "demo/pcsftr", "--work-dir", folder / "run", "--overwrite", "--cfg-options", *frozen]
        train += [f"dataset.num_images={count}", "dataset.size=64"]
        measure(f"extraction, {count} images", *train, "train_dataloader.num_batch_per_epoch=1")
        measure(f"training, {count} images", *train)
        (pictures,) = filter(Path.is_dir, folder.glob(f"scenes/*-{count}x*"))
        measure(f"captioning, {count} images", "caption", folder / "run", pictures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"captions": captions, "scene": scene, "growth": growth}[sys.argv[1]](Path(scratch), sys.argv[2])
