"""A large model captions a sample of UCM's tiles, they are corrected, and the instant model learns from them.

python benchmarks/teacher_loop.py RUNS_DIR TEACHER [--endpoint URL] [--precision int8] [--sample 60] [--test-every 10]

Each tile's first true caption stands in for a person's correction. The teacher and a student of each kind of caption
are scored on the same test tiles. The teacher's captions and finished runs are reused.
"""

import argparse
import random
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
from few_labels import captions, scene_accuracy, trained

from modcap.data.audit import read_splits
from modcap.inference.job import Job
from modcap.inference.types import Decoding
from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.registry import DATASETS
from modcap.text.tokenizer import tokenize
from modcap.utils.files import read_json

PROMPT = "Describe this aerial view in one short sentence."
VAL_SHARE = 0.1  # Of the sample. A run must have validation images, though the instant model chooses nothing on them.


def kept_share(said: list[str], corrected: list[str]) -> float:
    """Give the share of the corrected captions' words that the teacher had written, in their order."""
    pairs = [(tokenize(own), tokenize(right)) for own, right in zip(said, corrected, strict=True)]
    kept = sum(block.size for own, right in pairs for block in SequenceMatcher(None, own, right).get_matching_blocks())
    return kept / sum(len(right) for _, right in pairs)


def with_interval(values: np.ndarray) -> str:
    low, high = interval_of_mean(100 * values)
    return f"{100 * values.mean():.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("--endpoint")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--sample", type=int, default=60)
    parser.add_argument("--test-every", type=int, default=10, help="Score one in so many of the test tiles.")
    given = parser.parse_args()

    splits = read_splits(DATASETS.build({"type": "UCM"}))
    sample, test = random.Random(0).sample(splits["train"], given.sample), splits["test"][:: given.test_every]
    given.runs.mkdir(parents=True, exist_ok=True)
    output, loading = given.runs / "teacher.json", {"endpoint": given.endpoint, "precision": given.precision}
    images = [str(record.image) for record in [*sample, *test]]
    Job(given.teacher, images, output=output, resume=True, loading=loading, decoding=Decoding(prompt=PROMPT)).run()
    teacher = {Path(row["image"]): row["caption"] for row in read_json(output)}

    labels = {"uncorrected": [teacher[r.image] for r in sample], "corrected": [r.captions[0] for r in sample]}
    print(f"The corrections keep {kept_share(*labels.values()):.0%} of their words from the teacher")
    said, held_out = {"teacher": [teacher[record.image] for record in test]}, round(VAL_SHARE * len(sample))
    for name, texts in labels.items():
        records = [record._replace(captions=(text,)) for record, text in zip(sample, texts, strict=True)]
        run = trained(
            given.runs / name, "instant/custom", records[held_out:], records[:held_out], {"metrics": ["CIDEr"]}
        )
        said[f"student, {name}"] = [caption.text for caption in captions(run, test)]

    ciders = {name: ImageScores(own, [record.captions for record in test]).cider for name, own in said.items()}
    for name, cider in ciders.items():
        scene = scene_accuracy(said[name], test, splits["train"])
        gain = with_interval(cider - ciders["teacher"])
        print(f"{name}: CIDEr {with_interval(cider)}, over the teacher {gain}, right scene {scene:.0%} of {len(test)}")


if __name__ == "__main__":
    main()
