"""What does a model lose when an ONNX export's beam search takes the place of its own? On UCM's validation split.

python benchmarks/beam_cost.py MODEL...

The models are seeds of one recipe. Each image's CIDEr is averaged over them, and the interval resamples the images.
"""

import argparse
from functools import partial

import numpy as np

from modcap.data.audit import read_splits
from modcap.engine.prediction import caption_batch, model_batches, predict_all
from modcap.inference.backends.loading import load_model
from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.registry import DATASETS
from modcap.search.options import with_options

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    records = read_splits(DATASETS.build({"type": "UCM"}, "dataset"))["val"]
    own: list[np.ndarray] = []
    beam: list[np.ndarray] = []
    for name in arguments.models:
        backend = load_model(name, None, "fp32")
        search = backend.search
        batches = model_batches(backend, records, backend.compute)
        for scores, backend.search in ((own, search), (beam, with_options(search, {"search": "BeamSearch"}))):
            captions = predict_all(partial(caption_batch, backend), batches, backend.compute, 64)
            scored = ImageScores([caption.text for caption in captions], [record.captions for record in records])
            scores.append(100 * scored.cider)
        print(f"{name}: {search['type']} {own[-1].mean():.1f}, beam search {beam[-1].mean():.1f}")
    change = np.mean(beam, axis=0) - np.mean(own, axis=0)
    low, high = interval_of_mean(change)
    print(f"CIDEr {np.mean(own):.1f} -> {np.mean(beam):.1f}: {change.mean():+.1f} ({low:+.1f} to {high:+.1f})")
