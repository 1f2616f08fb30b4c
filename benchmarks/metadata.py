"""What --xmp and --embed add to a caption job, for each image.

python benchmarks/metadata.py [IMAGES]      by default 100 of each kind

The same job runs with and without the flag, in turns, on copies in the temporary folder. Its model costs nothing and
decodes nothing, so all the difference is the metadata's: starting ExifTool, reading, writing, checking and syncing.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from modcap.data.images.picture import Picture
from modcap.inference import BACKENDS, Backend, Caption, Key
from modcap.inference.job import Job

ROUNDS = 3
# Each kind's size in pixels, and Pillow's options. The noise gives files as large as a camera's.
KINDS: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
    "phone.jpg": ((4000, 3000), {"quality": 90}),
    "camera.jpg": ((6000, 4000), {"quality": 93}),
    "phone.heic": ((4000, 3000), {"quality": 40, "enc_params": {"preset": "ultrafast"}}),
    "screen.png": ((1920, 1080), {}),
    "scan.tif": ((2000, 1500), {}),
}
TAGS = ["-Make=Camera", "-DateTimeOriginal=2020:01:01 10:00:00", "-GPSLatitude=41.9", "-XMP:Rating=3"]


@BACKENDS.register_module("free")
class Free(Backend):
    def identity(self) -> str:
        return "free"

    def read(self, picture: Picture, options: Any) -> None:
        return None

    def caption(self, pictures: Mapping[Key, Any], options: Any) -> dict[Key, Caption]:
        return dict.fromkeys(pictures, Caption("A grey cat is sitting on a stone wall in front of the sea."))


def draw(path: Path, size: tuple[int, int], options: dict[str, Any]) -> None:
    noise = np.random.default_rng(0).integers(110, 138, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).save(path, **options)
    subprocess.run(["exiftool", "-q", "-overwrite_original", *TAGS, path], check=True)


def added_milliseconds(original: Path, count: int) -> list[float]:
    """Time a job on ``count`` copies with neither flag, and then with each. Give what each adds for an image."""
    seconds = []
    flag_sets: list[dict[str, Any]] = [{}, {"xmp": True}, {"embed": True}]
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        for number in range(count):
            shutil.copy(original, Path(folder, f"{number}{original.suffix}"))
        subprocess.run(["sync", "--file-system", folder], check=True)  # The copies' own writing is not the job's.
        for flags in flag_sets:
            start = time.perf_counter()
            Job("free:model", [folder], output=Path(folder, "captions.csv"), **flags).run()
            seconds.append(time.perf_counter() - start)
            for sidecar in Path(folder).glob("*.xmp"):
                sidecar.unlink()
    return [(each - seconds[0]) / count * 1000 for each in seconds[1:]]


def main(folder: Path, count: int) -> None:
    print("| File | MB | `--xmp`, ms | `--embed`, ms |\n|---|---:|---:|---:|")
    for name, (size, options) in KINDS.items():
        draw(original := folder / name, size, options)
        rounds = [added_milliseconds(original, count) for _ in range(ROUNDS)]
        figures = " | ".join(f"{median(times):.0f}" for times in zip(*rounds, strict=True))
        print(f"| {name}, {size[0]} x {size[1]} | {original.stat().st_size / 1e6:.1f} | {figures} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 100)
