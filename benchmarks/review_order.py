"""Whether the review page's order picks better images to caption than chance does, on UCM.

python benchmarks/review_order.py RUNS_DIR [--seeds 0 1 2] [--picks 100] [--cfg-options KEY=VALUE ...]

For each seed, a first model is trained on 30 random training tiles, and stands for the model that is served. It
captions the other training tiles. The page's order picks 100 of those, chance picks 100, and a new model is trained on
each hundred alone, with their true captions standing in for a reviewer. Every run is validated on the same tenth
of the validation tiles. It is scored on the other nine tenths, on the test tiles, and on half of the `rest`: the
training tiles that neither picked, which a user would caption next. Finished runs are reused.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import numpy as np
from few_labels import captions, trained

from modcap.config.options import parse_options
from modcap.data.audit import read_splits
from modcap.inference.types import Caption
from modcap.metrics.intervals import ImageScores
from modcap.registry import DATASETS
from modcap.serve.review.order import pick, weights

FIRST_TILES = 30


def in_page_order(said: Sequence[Caption], count: int) -> list[int]:
    embeddings = np.array([caption.embedding for caption in said])
    weight = weights(np.array([c.confidence for c in said]), np.array([c.unfamiliar for c in said]))
    return pick(embeddings, weight, embeddings[:0], count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--config", default="best/custom")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--picks", type=int, default=100)
    parser.add_argument("--every", type=int, default=1, help="Use every nth tile of each split, for a quick trial.")
    parser.add_argument("--cfg-options", nargs="+", default=[])
    given = parser.parse_args()

    splits = {name: own[:: given.every] for name, own in read_splits(DATASETS.build({"type": "UCM"})).items()}
    choosing = splits["val"][::10]
    scored = {"val": [record for record in splits["val"] if record not in choosing], "test": splits["test"]}
    scores = defaultdict(list)
    for seed in given.seeds:
        options = {"randomness.seed": seed, "metrics": ["CIDEr"]} | parse_options(given.cfg_options)
        tiles = random.Random(seed).sample(splits["train"], len(splits["train"]))
        first, pool = tiles[:FIRST_TILES], tiles[FIRST_TILES:]
        brief = {"train_cfg.min_updates": 100} | options
        served = trained(given.runs / f"first-seed{seed}", given.config, first, choosing, brief)
        picked = [pool[row] for row in in_page_order(captions(served, pool), given.picks)]
        scored["rest"] = [record for record in pool[given.picks :: 2] if record not in picked]
        for order, chosen in (("page", picked), ("random", pool[: given.picks])):
            model = trained(given.runs / f"{order}-seed{seed}", given.config, chosen, choosing, options)
            for split, records in scored.items():
                said = [caption.text for caption in captions(model, records)]
                scores[order, split].append(100 * ImageScores(said, [r.captions for r in records]).cider.mean())
            own = ", ".join(f"{split} {scores[order, split][-1]:.1f}" for split in scored)
            print(f"seed {seed}, {order}: CIDEr {own}; {len({r.scene for r in chosen})} scenes", flush=True)
    for split in scored:
        page, chance = scores["page", split], scores["random", split]
        gains = ", ".join(f"{ours - theirs:+.1f}" for ours, theirs in zip(page, chance, strict=True))
        print(f"mean {split} CIDEr: page {mean(page):.1f}, random {mean(chance):.1f}; gain by seed {gains}")


if __name__ == "__main__":
    main()
