"""Train a config on a few of a dataset's captioned images, as a user would, and score it on fixed validation images.

python benchmarks/few_labels.py RUNS_DIR CONFIG Flickr8k 100 --val 500 [--test 1000] [--cfg-options KEY=VALUE ...]

The run gets a CSV of images, captions and splits, with no scene labels. Flickr8k gives its first images. UCM is sorted
by scene, so it gives a seeded sample, and also gets a score for the scene: a caption's scene is that of the UCM
training caption nearest to it by CIDEr-D. A finished run is reused.
"""

import argparse
import csv
import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import modcap
from modcap.config.options import parse_options
from modcap.data.audit import read_splits
from modcap.data.records import Record
from modcap.engine.prediction import caption_batch, model_batches, predict_all
from modcap.engine.run_folder import RunFolder
from modcap.inference.backends.loading import load_model
from modcap.inference.types import Caption
from modcap.metrics.predictions import write_predictions
from modcap.metrics.scorers import Scorer
from modcap.models.cpu import PackedWeights
from modcap.models.outliers import summaries
from modcap.registry import DATASETS
from modcap.structures import Batch
from modcap.text.cider import DocumentFrequency, cider_d, norms
from modcap.text.scored_words import ScoredWords
from modcap.utils.files import read_json

COCO_SAMPLE = {"type": "COCO", "root": "coco_sample", "annotations": "captions.json", "images": "images"}


def trained(
    folder: Path, config: str, train: Sequence[Record], val: Sequence[Record], options: dict[str, Any]
) -> RunFolder:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        (r.image, text, split) for split, own in (("train", train), ("val", val)) for r in own for text in r.captions
    ]
    with (folder / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    modcap.train(config, data=folder / "captions.csv", options=options, work_dir=folder, resume=True)
    return RunFolder(folder)


def captions(run: RunFolder, records: Sequence[Record]) -> list[Caption]:
    """What ``Captioner.stream`` would give in the run's precision, but from stored features."""
    backend = load_model(run.model, None, run.read()["config"]["precision"])
    outlier_detector, compute = backend.outlier_detector, backend.compute

    def predict(batch: Batch) -> list[Caption]:
        said = caption_batch(backend, batch)
        if outlier_detector is None:
            return said
        own = zip(said, outlier_detector.unfamiliar(batch.visual), summaries(batch.visual), strict=True)
        return [replace(caption, unfamiliar=far, embedding=vector.half().numpy()) for caption, far, vector in own]

    with PackedWeights(backend.model.parameters()).in_use():
        return predict_all(predict, model_batches(backend, records, compute, to_caption=True), compute, 32)


def scene_accuracy(said: Sequence[str], records: Sequence[Record], training: Sequence[Record]) -> float:
    words = ScoredWords(None)
    frequency = DocumentFrequency([words.of_texts(record.captions) for record in training])
    # A caption that several scenes share counts for the one that has it most often.
    uses = Counter((caption, record.scene) for record in training for caption in record.captions)
    scenes = dict(pair for pair, _ in reversed(uses.most_common()))
    known = words.of_texts(list(scenes))
    known_norms, names = norms(known, frequency), list(scenes.values())
    nearest = [names[cider_d(words.of_texts([text]), known, known_norms, frequency).argmax()] for text in said]
    return sum(scene == record.scene for scene, record in zip(nearest, records, strict=True)) / len(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("config")
    parser.add_argument("dataset", choices=["Flickr8k", "UCM"])
    parser.add_argument("train", type=int)
    parser.add_argument("--val", type=int, help="Score only this many validation images.")
    parser.add_argument("--choose", type=int, help="Choose the epoch on only this many of them.")
    parser.add_argument("--test", type=int, default=0, help="Also score this many test images.")
    parser.add_argument("--coco", type=int, default=0, help="Also score this many images of coco_sample.")
    parser.add_argument("--seed", type=int, default=0, help="Of the run, and of UCM's sample.")
    parser.add_argument("--cfg-options", nargs="+", default=[])
    given = parser.parse_args()

    splits = read_splits(DATASETS.build({"type": given.dataset}))
    pool, val = splits["train"], splits["val"][: given.val]
    train = random.Random(given.seed).sample(pool, given.train) if given.dataset == "UCM" else pool[: given.train]
    choosing = val[:: len(val) // given.choose][: given.choose] if given.choose else val
    words = [given.config, given.dataset, str(len(train)), str(len(choosing)), *given.cfg_options]
    name = re.sub(r"[^\w.=]+", "-", " ".join(words)) + f"-seed{given.seed}"
    options = {"randomness.seed": given.seed, "metrics": ["BLEU", "CIDEr"]} | parse_options(given.cfg_options)
    run = trained(given.runs / name, given.config, train, choosing, options)
    print(f"{name}: trained in {read_json(run.summary)['minutes']:.1f} minutes")

    coco = read_splits(DATASETS.build(COCO_SAMPLE))["train"][: given.coco] if given.coco else []
    for split, records in {"val": val, "test": splits["test"][: given.test], "coco": coco}.items():
        if records:
            said = [caption.text for caption in captions(run, records)]
            write_predictions(run.folder / f"scored_{split}.json", records, said)
            own = Scorer(["BLEU", "CIDEr"])(said, [record.captions for record in records])
            scores = {key: own[key] for key in ("Bleu_4", "CIDEr")}
            if given.dataset == "UCM":
                scores["scene"] = scene_accuracy(said, records, pool)
            print(split, json.dumps({key: round(100 * value, 1) for key, value in scores.items()}), flush=True)


if __name__ == "__main__":
    main()
