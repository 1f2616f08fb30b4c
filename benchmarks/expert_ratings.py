"""How well each score agrees with people: Kendall's tau-c on Flickr8k-Expert (Hodosh et al. 2013).

python benchmarks/expert_ratings.py [--images N] [--precision bf16] [--output FILE.json]

The protocol is CLIPScore's (Hessel et al. 2021). A rated caption that is one of its image's five references is left
out, and each of a pair's three ratings is an observation of its own. Nothing is fitted to the ratings.

Each image and each distinct text is embedded once and stored in MODCAP_CACHE, so a stopped run goes on where it was,
and a larger slice reuses a smaller one.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modcap.cli.tables import print_scores
from modcap.data.datasets.photographs import Flickr8k
from modcap.metrics.predictions import Images
from modcap.metrics.scorers import Scorer
from modcap.utils.files import read_text, write_json


class Rating(NamedTuple):
    """One person's verdict on a caption, from 1 (unrelated to the image) to 4 (describes it)."""

    image: str
    caption: str
    references: list[str]
    value: int


def read_ratings(root: Path, images: int | None = None) -> list[Rating]:
    """Those of the first ``images`` images in the file, or of all."""
    captions, references = {}, defaultdict(list)
    for line in read_text(root / "Flickr8k.token.txt").splitlines():
        key, text = line.split("\t")
        captions[key] = " ".join(text.split())
        references[key.partition("#")[0]].append(captions[key])
    rows = [line.split("\t") for line in read_text(root / "ExpertAnnotations.txt").splitlines()]
    chosen = set(list(dict.fromkeys(row[0] for row in rows))[:images])
    return [
        Rating(image, captions[key], references[image], int(value))
        for image, key, *values in rows
        if image in chosen and captions[key] not in references[image]
        for value in values
    ]


def tau_c(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Stuart's form of Kendall's tau, which allows for the ratings' few levels."""
    levels, surplus = np.unique(ratings), 0
    for level in levels[1:]:
        lower, own = np.sort(scores[ratings < level]), scores[ratings == level]
        concordant, discordant = lower.searchsorted(own, "left"), len(lower) - lower.searchsorted(own, "right")
        surplus += int((concordant - discordant).sum())
    classes = min(len(levels), len(np.unique(scores)))
    return 2 * surplus * classes / (len(scores) ** 2 * (classes - 1)) if classes > 1 else 0.0


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="flickr8k", help="The dataset's folder, by default in MODCAP_DATA.")
    parser.add_argument("--images", type=int, metavar="N", help="Only the first N of the 1,000 rated images.")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="That of SigLIP.")
    parser.add_argument("--device")
    parser.add_argument("--metrics", nargs="+", default=["BLEU", "ROUGE_L", "CIDEr", "SigLIP", "RefSigLIP"])
    parser.add_argument("--output", type=Path, help="Also write the results to this JSON file.")
    options = parser.parse_args(arguments)
    dataset = Flickr8k(options.root)
    if not (dataset.root / "ExpertAnnotations.txt").is_file():
        parser.error(f"{dataset.root} has no ExpertAnnotations.txt. Name Flickr8k's folder with --root.")
    if options.images is not None and options.images < 2:
        parser.error("--images must be 2 or more.")

    ratings = read_ratings(dataset.root, options.images)
    names, captions, references, values = zip(*ratings, strict=True)
    images = Images([dataset.images / name for name in names], device=options.device, precision=options.precision)
    scores = Scorer(options.metrics).itemized(captions, references, images, every_metric=True)
    taus = {name: tau_c(own, np.array(values)) for name, own in scores.by_image.items()}
    print_scores({f"tau-c, {len(ratings)} ratings of {len(set(names))} images": taus})
    if options.output:
        counts = {"images": len(set(names)), "ratings": len(ratings)}
        write_json(options.output, counts | {"precision": options.precision, "tau_c": taus})


if __name__ == "__main__":
    main()
