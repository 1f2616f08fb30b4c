"""Compare runs that went on from one checkpoint: scores, the learned reward, and signs of bad fluency.

python benchmarks/rl_table.py COSINE_A2C_RUN OTHER_RUN...

The first run's reward network judges them all.
"""

import sys
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch

from modcap.cli.tables import print_comparison
from modcap.data.audit import read_splits
from modcap.data.batches import caption_rows
from modcap.engine.prediction import model_batches, predict_all
from modcap.engine.run_folder import RunFolder
from modcap.inference.backends.loading import load_model
from modcap.metrics.predictions import align, read_predictions
from modcap.models.folder import ModelFolder
from modcap.registry import DATASETS
from modcap.structures import Batch
from modcap.text.tokenizer import tokenize
from modcap.utils.devices import Compute, pick_device
from modcap.utils.files import read_json

DANGLING = {"a", "an", "the", "and", "of", "in", "on", "at", "with", "to", "is", "are", "its", "his", "her"}


def main(folders: list[str]) -> None:
    runs = [RunFolder(Path(folder)) for folder in folders]
    config = runs[0].read()["config"]
    compute = Compute(pick_device(), config["precision"])
    backend = load_model(runs[0].model, None, "fp32")
    network = ModelFolder(config["loss"]["reward"]["network"]).model().to(compute.device)
    splits = read_splits(DATASETS.build(config["dataset"]))
    seen = {pair for record in splits["train"] for text in record.captions for pair in pairwise(tokenize(text))}

    for split in ("val", "test"):
        batches, rows = model_batches(backend, splits[split], compute), []
        for run in runs:
            texts = align(read_predictions(run.predictions(split)), splits[split], run.folder)

            def cosines(batch: Batch, texts: list[str] = texts) -> list[float]:
                tokens, _ = caption_rows([[backend.vocabulary.encode(texts[n])] for n in batch.indices.tolist()])
                return network(batch.visual, tokens[:, 1:].to(compute.device))[:, -1].tolist()

            scores, words = read_json(run.metrics)[split], [text.split() for text in texts]
            pairs = [list(pairwise(caption)) for caption in words]
            percentages = {
                "BLEU-4": scores["Bleu_4"],
                "CIDEr": scores["CIDEr"],
                "cosine": fmean(predict_all(cosines, batches, compute, 100)),
                "distinct": read_json(run.summary)["diversity"][split]["distinct"],
                "dangling end": fmean(caption[-1] in DANGLING for caption in words),
                "repeated pair": fmean(len(set(own)) < len(own) for own in pairs),
                "unseen pair": fmean(not seen.issuperset(own) for own in pairs),
            }
            row = {name: f"{100 * value:.1f}" for name, value in percentages.items()}
            rows.append({"run": run.read()["name"], **row, "words": f"{fmean(map(len, words)):.1f}"})
        print_comparison(f"{split}, x 100", rows, "markdown")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
