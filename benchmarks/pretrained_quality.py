"""Score pretrained captioners as a user gets them, each paired against the first.

python benchmarks/pretrained_quality.py RUNS_DIR held_out|val|flickr8k MODEL... [--images N] [--no-siglip]
python benchmarks/pretrained_quality.py RUNS_DIR print MODEL...

held_out  The 120 photographs of coco_sample/held_out.txt, which are only ever scored.
val       The 60 photographs of coco_sample on which general's settings are chosen.
flickr8k  Flickr8k's first 500 validation images.
print     Drawn screenshots, each with one word in it. The score is how many of the words the model reads.

A MODEL may end in a precision, as in general,fp32. Captions are kept in RUNS_DIR, and reused.
"""

import argparse
import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from modcap import Captioner
from modcap.data.audit import read_splits
from modcap.data.records import Record
from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.metrics.predictions import Images
from modcap.metrics.siglip import SigLIP
from modcap.registry import DATASETS
from modcap.utils.console import track
from modcap.utils.files import digest, read_json, write_json

WORDS = ("Invoice", "Harbour", "Settings", "Tuesday", "Weather", "Library")
SCREEN, PRINT_SIZES = (1280, 800), (64, 32, 20)  # In pixels.


def photographs(name: str) -> list[Record]:
    if name == "flickr8k":
        return read_splits(DATASETS.build({"type": "Flickr8k"}))["val"][:500]
    return runpy.run_path(str(Path(__file__).parents[1] / "tools" / "learn_prompt.py"))["coco_splits"]()[name]


def captions(runs: Path, model: str, files: Sequence[Path], **decoding: Any) -> list[str]:
    name, _, precision = model.partition(",")
    options: dict[str, Any] = {"precision": precision or None}
    captioner = Captioner.load(name, **options)
    kept = runs / f"{digest([captioner.identity(), decoding])}.json"
    said = read_json(kept) if kept.exists() else {}
    missing = [file for file in files if file.name not in said]
    for file, caption in zip(missing, track(captioner.stream(missing, **decoding), model, len(missing)), strict=True):
        if isinstance(caption, Exception):
            raise caption
        said[file.name] = caption.text
        write_json(kept, said)
    return [said[file.name] for file in files]


def score_photographs(given: argparse.Namespace) -> None:
    records = photographs(given.job)[: given.images]
    files, first = [record.image for record in records], None
    for model in given.models:
        said = captions(given.runs, model, files)
        by_image = ImageScores(said, [record.captions for record in records])
        scores = {"CIDEr": 100 * by_image.cider}
        if not given.no_siglip:
            scores["SigLIP"] = 100 * SigLIP()([], said, Images(files)).by_image["SigLIP"]
        first = first or scores
        parts = [f"BLEU-4 {100 * by_image.of(np.ones(len(said)))['Bleu_4']:.1f}"]
        for name, own in scores.items():
            low, high = interval_of_mean(own - first[name])
            parts.append(f"{name} {own.mean():.1f} ({low:+.1f} to {high:+.1f})")
        words = sum(len(text.split()) for text in said) / len(said)
        print(f"{model}, {len(files)} images: {', '.join(parts)}, {words:.1f} words", flush=True)


def screenshot(file: Path, word: str, size: int, place: int) -> Path:
    """Draw an application's window, with ``word`` in print of this size."""
    image = Image.new("RGB", SCREEN, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, SCREEN[0], 48), fill="steelblue")
    draw.rectangle((0, 48, 220, SCREEN[1]), fill="gainsboro")
    draw.text((280 + 110 * place, 120 + 95 * place), word, fill="black", font=ImageFont.load_default(size))
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file)
    return file


def score_print(given: argparse.Namespace) -> None:
    cases = [(word, size, place) for size in PRINT_SIZES for place, word in enumerate(WORDS)]
    files = [screenshot(given.runs / f"{word}-{size}.png", word, size, place) for word, size, place in cases]
    for model in given.models:
        said = captions(given.runs, model, files, prompt="What word is written in this image?")
        read = [size for (word, size, _), text in zip(cases, said, strict=True) if re.search(word, text, re.IGNORECASE)]
        print(f"{model}:", ", ".join(f"{read.count(size)} of {len(WORDS)} at {size} pixels" for size in PRINT_SIZES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("job", choices=["held_out", "val", "flickr8k", "print"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, help="Score only this many.")
    parser.add_argument("--no-siglip", action="store_true")
    given = parser.parse_args()
    (score_print if given.job == "print" else score_photographs)(given)


if __name__ == "__main__":
    main()
