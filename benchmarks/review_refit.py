"""How long the review page takes to learn from a correction, and whether that holds up a save.

python benchmarks/review_refit.py [--collection 50000] [--checked 1000] [--rounds 10]

The collection is one scene's tiles. Their captions and embeddings of 1,536 channels are made up, to spare a model.
The server is a process of its own. Each round saves one correction, and waits as the page does for the refit and for
60 suggestions. It then saves more while the rest of the collection gets its suggestions.
"""

import argparse
import json
import math
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from serve import Client, serving
from timing import timed

from modcap.inference.types import Caption
from modcap.serve.review.database import Database
from modcap.serve.review.store import Change, Store

KINDS, CHANNELS, TILE = 40, 1536, 16
WORDS = [f"word{number}" for number in range(300)]
PLUGIN = """
from modcap.inference import BACKENDS, Backend, Caption

@BACKENDS.register_module("made-up")
class MadeUp(Backend):
    gives_embeddings = True
    identity = lambda self: "made up"
    caption = lambda self, pictures, options: dict.fromkeys(pictures, Caption("a tile"))
"""


def caption(id: int) -> str:
    """Make up a caption of twelve words, of which all but two are those of the tile's kind."""
    return " ".join(random.Random(id % KINDS).sample(WORDS, 10) + random.Random(id).sample(WORDS, 2))


def fill(path: Path, checked: int) -> None:
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(KINDS, CHANNELS))
    with closing(Database(path)) as database:
        store = Store(database, database.select("SELECT max(model) FROM items")[0][0])
        ids = store.ids()
        vectors = (centres[id % KINDS] + generator.normal(size=CHANNELS) for id in ids)
        store.add_captions((id, Caption(caption(-id), embedding=next(vectors))) for id in ids)
        store.change_many([Change(id, [caption(id)], True, 0) for id in ids[-checked:]], "The first checks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collection", type=int, default=50_000)
    parser.add_argument("--checked", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        side, plugin = TILE * math.ceil(given.collection**0.5), Path(scratch, "made_up.py")
        Image.new("RGB", (side, side), "grey").save(Path(scratch, "scene.png"))
        plugin.write_text(PLUGIN)
        arguments = "made-up:tiles", scratch, "--tile", TILE, "--plugin", plugin, "--db", Path(scratch, "a.db")
        with serving(*arguments) as server, closing(Client(server)) as client:
            while (progress := client.call("GET", "/api/progress")[1])["waiting"] == progress["all"]:
                time.sleep(0.1)
        fill(arguments[-1], given.checked)
        with serving(*arguments) as server, closing(Client(server)) as client:
            unchecked = iter(client.call("GET", "/api/find?show=unchecked")[1])
            page = "/api/items?" + "&".join(f"id={next(unchecked)}" for _ in range(60))

            def save() -> int:
                change = {"captions": [caption(id := next(unchecked))], "revision": 0}
                return client.call("PUT", f"/api/items/{id}", json.dumps(change).encode())[1]["revision"]

            def learn() -> None:
                revision = save()
                while client.call("GET", "/api/progress")[1]["learning"]["revision"] < revision:
                    time.sleep(0.3)  # As the page waits.
                assert all(item["suggestion"] for item in client.call("GET", page)[1])

            def saves() -> list[float]:
                times = []
                for _ in range(5):
                    time.sleep(0.1)
                    times.append(timed(save)[1])
                return times

            learn()
            rounds = [(timed(learn)[1], saves()) for _ in range(given.rounds)]
            client.call("PUT", "/api/learning", b'{"is_on": false}')
            time.sleep(2)
            times = {
                "a save, the refit and the page's suggestions": [seconds for seconds, _ in rounds],
                "a save while it learns": [seconds for _, own in rounds for seconds in own],
                "a save with learning off": [seconds for _ in range(4) for seconds in saves()],
            }
    print(f"{given.checked:,} checked among {progress['all']:,}")
    for name, own in times.items():
        print(f"{name}: median {1000 * median(own):.0f} ms, slowest {1000 * max(own):.0f} ms")


if __name__ == "__main__":
    main()
