"""Time and peak memory of commands on large made-up inputs.

python benchmarks/scale.py captions IMAGES      inspect and evaluate, on five captions for each image
python benchmarks/scale.py scorers IMAGES       evaluate on those captions, against pycocoevalcap's scorers
python benchmarks/scale.py regression IMAGES    fit the instant model's regression to such captions, and use it
python benchmarks/scale.py raster MODEL_DIR     caption a 20,000 x 20,000 GeoTIFF in tiles
python benchmarks/scale.py growth IMAGES        extract, train and caption, on this many images and ten times as many
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    output: bytes


def measure(label: str, *arguments: object) -> Measured:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "modcap", *map(str, arguments)], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{label} failed")
        seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GB", flush=True)
        output.seek(0)
        return Measured(seconds, cpu_seconds, output.read())


def write_captions(folder: Path, images: str) -> tuple[Path, Path]:
    """Ten words a caption from a Zipf law over 25,000, which repeats fewer n-grams than real captions do."""
    odds, count = 1 / np.arange(1, 25_001), int(images)
    words = np.random.default_rng(0).choice(len(odds), (count, 6, 10), p=odds / odds.sum())
    with (folder / "references.jsonl").open("w") as references, (folder / "said.jsonl").open("w") as said:
        for number, own in enumerate(words):
            first, *rest = (" ".join(f"w{word}" for word in caption) for caption in own)
            print(json.dumps({"image": f"{number}.jpg", "caption": first}), file=said)
            print(json.dumps({"image": f"{number}.jpg", "caption": rest}), file=references)
    return folder / "said.jsonl", folder / "references.jsonl"


def captions(folder: Path, images: str) -> None:
    said, references = write_captions(folder, images)
    measure("inspect", "inspect", references)
    measure("evaluate", "evaluate", said, references, "--metrics", "BLEU", "ROUGE_L", "CIDEr")


def scorers(folder: Path, images: str) -> None:
    """The peer is timed on tokenised captions in memory. The command also starts, reads, matches and tokenises."""
    files = write_captions(folder, images)
    command = measure("evaluate", "evaluate", *files, "--metrics", "BLEU", "ROUGE_L", "CIDEr", "--json")

    from modcap.metrics.scorers import Pycocoevalcap, Scorer, tokenized

    scorer = Scorer(["BLEU", "ROUGE_L", "CIDEr"])
    said, wanted = ([json.loads(line)["caption"] for line in file.read_text().splitlines()] for file in files)
    start = time.process_time()
    scorer(said, wanted)
    scoring = time.process_time() - start
    print(f"of that, tokenising and scoring: {scoring:.1f} s of CPU", flush=True)

    pair, start, cpu_start = tokenized(said, wanted), time.perf_counter(), time.process_time()
    expected = Pycocoevalcap()(*pair)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    difference = max(abs(value - expected[f"{name}_coco"]) for name, value in json.loads(command.output).items())
    print(f"pycocoevalcap: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU; the scores differ by at most {difference:.0e}")
    print(f"ratio to the command: {seconds / command.seconds:.1f}, and {cpu_seconds / command.cpu_seconds:.1f} in CPU")
    print(f"ratio to tokenising and scoring: {cpu_seconds / scoring:.1f} in CPU")


def regression(folder: Path, images: str) -> None:
    """The embeddings are as wide as those of ``instant/ucm``, and the time leaves out computing them."""
    from modcap.models import CiderRegression

    lines = write_captions(folder, images)[1].read_text().splitlines()
    embeddings = np.random.default_rng(0).standard_normal((len(lines), 3072), np.float32)
    start = time.perf_counter()
    fitted = CiderRegression.fit(embeddings, [json.loads(line)["caption"] for line in lines])
    fitted_at = time.perf_counter()
    fitted.choose(embeddings[:100])
    print(f"fitting: {fitted_at - start:.1f} s; choosing for 100 images: {time.perf_counter() - fitted_at:.1f} s")
    fitted.save(folder)
    size, peak = (folder / "regression.safetensors").stat().st_size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory: {peak / 2**20:.2f} GB; file: {size / 2**30:.2f} GB")


def raster(folder: Path, model: str) -> None:
    import rasterio

    side, rows = 20_000, 250
    strip = np.random.default_rng(0).integers(256, size=(3, rows, side), dtype=np.uint8)
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**25),
        rasterio.open(folder / "raster.tif", "w", "GTiff", side, side, 3, dtype="uint8", **place) as raster,
    ):
        for top in range(0, side, rows):
            raster.write(strip, window=((top, top + rows), (0, side)))
    measure("raster", "caption", model, folder / "raster.tif", "--tile", 256, "--output", folder / "tiles.geojson")


def growth(folder: Path, images: str) -> None:
    """The demo on a frozen backbone with wide features: 25 kB an image, which would show if they piled up."""
    os.environ["MODCAP_CACHE"] = str(folder)
    frozen = ["model.train_backbone=False", "augmentation=[]", "init_from.backbone=None"]
    frozen += ["model.backbone.image_size=64", "model.backbone.options.channels=[8,8,8,192]"]
    frozen += ["model.backbone.options.output_stride=8", "model.encoder.num_layers=0", "train_cfg.max_epochs=1"]
    for count in (int(images), 10 * int(images)):
        draw = f"from modcap.data.datasets.generated import GeneratedScenes as G; G({count}, 64).read()"
        subprocess.run([sys.executable, "-c", draw], check=True)  # Here, torch would add to each child's peak.
        train = ["train", "demo/pcsftr", "--work-dir", folder / "run", "--overwrite", "--cfg-options", *frozen]
        train += [f"dataset.num_images={count}", "dataset.size=64"]
        measure(f"extraction, {count} images", *train, "train_dataloader.num_batch_per_epoch=1")
        measure(f"training, {count} images", *train)
        (pictures,) = filter(Path.is_dir, folder.glob(f"scenes/*-{count}x*"))
        measure(f"captioning, {count} images", "caption", folder / "run", pictures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {"captions": captions, "scorers": scorers, "regression": regression, "raster": raster, "growth": growth}
        jobs[sys.argv[1]](Path(scratch), sys.argv[2])
