"""`modcap caption` on files, start-up included, against its bare backbone on tensors in memory. They take turns.

python benchmarks/caption_speed.py MODEL_DIR FOLDER [--copies 10] [--rounds 3]

The bare backbone is the network as its library runs it, in batches of 32.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the command does, before torch is imported.

import torch
from timing import timed

from modcap.data.images.picture import Picture, find_images
from modcap.inference.backends.loading import load_model


@torch.no_grad()
def main(model: str, folder: Path, copies: int, rounds: int, scratch: Path) -> None:
    (backbone,), files = load_model(model, "cpu", "fp32").model.backbones(), find_images(folder.absolute())
    batches = torch.stack([backbone.read(Picture(file)) for file in files]).split(32)
    for number, file in enumerate(files * copies):
        (scratch / f"{number}{file.suffix}").symlink_to(file)
    command = [sys.executable, "-m", "modcap", "caption", model, str(scratch), "--device", "cpu"]

    def bare() -> None:
        for batch in batches * copies:
            backbone(batch)

    backbone(batches[0])
    jobs = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), bare
    times = [[timed(job)[1] for job in jobs] for _ in range(rounds)]
    whole, least = map(median, zip(*times, strict=True))
    print(f"{len(files) * copies} images: command {whole:.1f} s, backbone {least:.1f} s, ratio {whole / least:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--copies", type=int, default=1, help="How often each file is captioned.")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), scratch=Path(scratch))
