"""What 100 corrections on the review page are worth on UCM, in the page's order and at random.

python benchmarks/review_order.py RUNS_DIR [--seeds 0 1 2] [--corrections 100]

The training and validation tiles are served as one folder. One of a training tile's true captions, chosen by the seed,
stands in for a reviewer. The page's suggestions are then scored on the validation tiles, and on the `rest` of the
training tiles. A tile with no suggestion scores 0. `shown` scores only those suggestions that are sure enough to take
the place of a model's caption. The served model knows no caption: it gives only embeddings, from stored features.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any, cast

import numpy as np
from fastapi.testclient import TestClient
from few_labels import captions, trained

from modcap.data.audit import read_splits
from modcap.data.records import Record
from modcap.inference.backends.base import BACKENDS, Backend
from modcap.inference.types import Caption, Key
from modcap.metrics.intervals import ImageScores
from modcap.registry import DATASETS
from modcap.serve.server import prepared
from modcap.serve.settings import Settings

EMBEDDINGS: dict[str, np.ndarray] = {}  # By the file's name.
# The second half of instant/custom's channels is SigLIP's own embedding, which the page takes when it has no model's.
CHANNELS = {"instant/custom": slice(None), "SigLIP": slice(768, None)}


@BACKENDS.register_module("stored")
class Stored(Backend):
    """Gives each tile its stored embedding, and a caption that says nothing."""

    gives_embeddings = True

    def __init__(self, name: str) -> None:
        self.name = name

    def identity(self) -> str:
        return self.name

    def read(self, picture: Any, options: Any) -> str:
        return picture.path.name

    def caption(self, pictures: Mapping[Key, str], options: Any) -> dict[Key, Caption]:
        return {key: Caption(name, embedding=EMBEDDINGS[name][CHANNELS[self.name]]) for key, name in pictures.items()}


def reviewed(client: TestClient, records: Mapping[str, Record], order: str, seed: int, count: int) -> dict[str, float]:
    """Make the corrections, score the suggestions, and take the corrections back."""

    def items(ids: Sequence[int]) -> list[dict[str, Any]]:
        parts = (ids[first : first + 200] for first in range(0, len(ids), 200))
        return [item for part in parts for item in client.get("api/items", params={"id": part}).json()]

    def check(item: dict[str, Any], texts: list[str] | None) -> dict[str, Any]:
        change = {"captions": texts, "revision": item["revision"]}
        return client.put(f"api/items/{item['id']}", json=change).raise_for_status().json()

    def cider(tiles: list[dict[str, Any]], said: list[str]) -> float:
        return 100 * ImageScores(said, [records[tile["name"]].captions for tile in tiles]).cider.mean()

    chance = random.Random(seed)
    ids = client.get("api/find", params={"words": "train", "order": "worth"}).json()
    ids = ids if order == "page" else chance.sample(sorted(ids), len(ids))
    checked = [check(item, [chance.choice(records[item["name"]].captions)]) for item in items(ids[:count])]
    client.get("api/coverage")  # It waits for the last refit.
    val, rest = items(client.get("api/find", params={"words": "val"}).json()), items(ids[count:])
    for item in checked:
        check(item, None)
    return {
        "val": cider(val, [tile["suggestion"] or "" for tile in val]),
        "val with a suggestion, %": 100 * mean(bool(tile["suggestion"]) for tile in val),
        "val shown": cider(val, [tile["captions"][0] for tile in val]),
        "rest": cider(rest, [tile["suggestion"] or "" for tile in rest]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--corrections", type=int, default=100)
    given = parser.parse_args()

    splits = read_splits(DATASETS.build({"type": "UCM"}))
    records = {f"{split}-{r.image.name}": r for split in ("train", "val") for r in splits[split]}
    few = splits["train"][::80]  # The model is trained only so that it can be asked for embeddings.
    run = trained(given.runs / "features", "instant/custom", few, splits["train"][1::80], {"metrics": ["CIDEr"]})
    for name, said in zip(records, captions(run, list(records.values())), strict=True):
        EMBEDDINGS[name] = np.asarray(said.embedding)
    for features in CHANNELS:
        scores: dict[tuple[str, str], list[float]] = defaultdict(list)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "tiles")).mkdir()
            for name, record in records.items():
                shutil.copy(record.image, folder / name)
            settings = Settings(f"stored:{features}", folder, port=0, captions=Path(scratch))  # No XMP is sought.
            with prepared(settings) as (server, _, address):
                client = TestClient(cast(Any, server.config.app), base_url=address)
                while client.get("api/progress").json()["waiting"]:
                    time.sleep(0.2)
                for order in ("page", "random"):
                    for seed in given.seeds:
                        for name, value in reviewed(client, records, order, seed, given.corrections).items():
                            scores[order, name].append(value)
        for (order, name), values in scores.items():
            by_seed = ", ".join(f"{value:.1f}" for value in values)
            print(f"{features}, {order}, {name}: {mean(values):.1f} ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
