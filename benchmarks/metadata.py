"""What --xmp and --embed add to a caption job, for each image.

python benchmarks/metadata.py [IMAGES]      by default 12 of each kind

The same job runs with and without the flag, in turns, on full-size copies in the temporary folder. Its model costs
nothing and decodes nothing, so all the difference is the metadata's: reading, writing, checking and syncing. The files
are in the page cache. Starting ExifTool, which a job does once, is given apart.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing, redirect_stderr
from io import BytesIO, StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

from modcap.data.images.picture import Picture
from modcap.data.xmp.exiftool import Assignment, ExifTool
from modcap.inference import BACKENDS, Backend, Caption, Key
from modcap.inference.job import Job

ROUNDS = 3
# Each kind's size in pixels, and Pillow's options. The noise gives as many bytes as real files have.
KINDS: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
    "phone.jpg": ((4000, 3000), {"quality": 90}),
    "camera.jpg": ((6000, 4000), {"quality": 93}),
    "phone.heic": ((2000, 1500), {"quality": 60, "enc_params": {"preset": "ultrafast"}}),  # HEIC is slow to encode.
    "screen.png": ((1920, 1080), {}),
    "scan.tif": ((2000, 1500), {}),
}
TAGS = ["-Make=Camera", "-DateTimeOriginal=2020:01:01 10:00:00", "-GPSLatitude=41.9", "-XMP:Rating=3"]


@BACKENDS.register_module("free")
class Free(Backend):
    def __init__(self, name: str) -> None:
        self.name = name

    def identity(self) -> str:
        return self.name

    def read(self, picture: Picture, options: Any) -> None:
        return None

    def caption(self, pictures: Mapping[Key, Any], options: Any) -> dict[Key, Caption]:
        return dict.fromkeys(pictures, Caption(f"A grey cat is sitting on wall {self.name} in front of the sea."))


def draw(path: Path, size: tuple[int, int], options: dict[str, Any]) -> None:
    noise = np.random.default_rng(0).integers(110, 138, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).save(path, **options)
    subprocess.run(["exiftool", "-q", "-overwrite_original", *TAGS, path], check=True)


def seconds_with_each_flag(folder: Path, turn: int) -> np.ndarray:
    """Time a job with neither flag, with ``--xmp`` and with ``--embed``. Each turn's caption replaces the last."""
    seconds = []
    flag_sets: list[dict[str, Any]] = [{}, {"xmp": True}, {"embed": True}]
    for flags in flag_sets:
        job = Job(f"free:{turn}", [str(folder)], output=folder / "captions.csv", overwrite=True, **flags)
        with redirect_stderr(StringIO()):
            start = time.perf_counter()
            job.run()
            seconds.append(time.perf_counter() - start)
        for sidecar in folder.glob("*.xmp"):
            sidecar.unlink()
    return np.array(seconds)


def added_milliseconds(original: Path, count: int) -> np.ndarray:
    """Give what ``--xmp`` and ``--embed`` add for an image, in a job on ``count`` copies."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            with Path(shutil.copy(original, Path(folder, f"{number}{original.suffix}"))).open("rb+") as copy:
                os.fsync(copy.fileno())  # The copies' own writing is not the job's.
        seconds = np.median([seconds_with_each_flag(Path(folder), turn) for turn in range(ROUNDS)], axis=0)
    return 1000 * (seconds[1:] - seconds[0]) / count


def main(folder: Path, count: int) -> None:
    print("| File | MB | `--xmp`, ms | `--embed`, ms |\n|---|---:|---:|---:|")
    with closing(ExifTool("this benchmark")) as exiftool:
        start = time.perf_counter()
        exiftool.write_copy(None, [Assignment("XMP-dc:Description", "A cat.")], BytesIO())
        starting = time.perf_counter() - start
        # A few images could not spread the cost of starting as a library does, so all the jobs share one process.
        with patch("modcap.data.xmp.library.ExifTool", return_value=exiftool), patch.object(exiftool, "close"):
            for name, (size, options) in KINDS.items():
                draw(original := folder / name, size, options)
                xmp, embed = added_milliseconds(original, count)
                print(f"| {name} | {original.stat().st_size / 1e6:.1f} | {xmp:.0f} | {embed:.0f} |", flush=True)
    print(f"\nStarting ExifTool takes {starting:.1f} s, once in a job.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 12)
