"""`modcap serve` under load, over loopback. The clients run on the same machine, and their work counts against it.

python benchmarks/serve.py MODEL FOLDER [--parts throughput latency overload kill gallery] [--minutes 10]

throughput  16 clients against `modcap caption` on the same files, in batches of 16. Neither's start-up counts.
latency     One client against `Captioner.caption` on the same bytes.
overload    128 clients, twice as many as the queue holds, with the server's memory.
kill        SIGKILL during edits, then a look for every confirmed one.
gallery     The page's requests on a large collection. Its captions and embeddings are made up, to spare the model.
"""

import argparse
import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the commands do, before torch is imported.

import numpy as np
import psutil
from PIL import Image
from timing import timed
from urllib3 import encode_multipart_formdata

from modcap import Captioner
from modcap.data.images.picture import find_images
from modcap.inference.types import Caption
from modcap.serve.review.database import Database
from modcap.serve.review.store import Change, Store

CLIENTS, OVERLOAD_CLIENTS, EDITORS = 16, 128, 4
MODCAP = [sys.executable, "-m", "modcap"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int


class Client(http.client.HTTPConnection):
    def __init__(self, server: Server) -> None:
        super().__init__("127.0.0.1", server.port, timeout=600)

    def call(
        self, method: str, path: str, body: bytes | None = None, kind: str = "application/json"
    ) -> tuple[int, Any]:
        self.request(method, path, body, {"Content-Type": kind})
        response = self.getresponse()
        return response.status, json.loads(response.read())

    def upload(self, file: Path) -> int:
        form = encode_multipart_formdata({"image": (file.name, file.read_bytes())})
        return self.call("POST", "/v1/captions", *form)[0]


@contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    command = [*MODCAP, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            for line in process.stderr:
                if found := re.search(r"http://127.0.0.1:(\d+)", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise SystemExit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Server(process, int(found[1]))
        finally:
            process.terminate()
            process.wait()


def expect_captions(server: Server, files: list[Path]) -> None:
    with closing(Client(server)) as client:
        assert {client.upload(file) for file in files} == {200}


def throughput(given: argparse.Namespace, files: list[Path]) -> str:
    def command() -> float:
        """From the end of its first batch, which has the start-up in it, to the end of its last."""
        arguments = [*MODCAP, "caption", given.model, *map(str, files[:CLIENTS] + files), f"--batch-size={CLIENTS}"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
            times = [time.perf_counter() for _ in process.stdout or []]
        assert len(times) == CLIENTS + len(files)
        return len(files) / (times[-1] - times[CLIENTS - 1])

    def clients(some: list[Path]) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda n: expect_captions(server, some[n::CLIENTS]), range(CLIENTS)))

    with serving(given.model) as server:
        clients(files[:CLIENTS])
        rounds = [(len(files) / timed(clients, files)[1], command()) for _ in range(given.rounds)]
    served, direct = map(median, zip(*rounds, strict=True))
    return f"{served:.2f} images/s served, {direct:.2f} by the command: {served / direct:.0%}"


def latency(given: argparse.Namespace, files: list[Path]) -> str:
    captioner = Captioner.load(given.model)
    with serving(given.model) as server:
        pairs = [
            (timed(expect_captions, server, [file])[1], timed(captioner.caption, file.read_bytes())[1])
            for file in files[:33]
        ]
    served, direct = map(median, zip(*pairs[1:], strict=True))
    return f"{1000 * served:.0f} ms served, {1000 * direct:.0f} ms in Python: {served / direct:.2f} times"


def overload(given: argparse.Namespace, files: list[Path]) -> str:
    stop = threading.Event()

    def insist() -> Counter[int | str]:
        answers = Counter[int | str]()
        with closing(Client(server)) as client:
            while not stop.is_set():
                try:
                    status: int | str = client.upload(random.choice(files))
                except (OSError, http.client.HTTPException):
                    status = "unanswered"
                    client.close()
                answers[status] += 1
                if status != 200:
                    stop.wait(1)  # As Retry-After asks.
        return answers

    with serving(given.model) as server, ThreadPoolExecutor(OVERLOAD_CLIENTS) as pool:
        clients, memory = [pool.submit(insist) for _ in range(OVERLOAD_CLIENTS)], []
        try:
            for _ in range(100):
                time.sleep(0.6 * given.minutes)
                memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        finally:
            stop.set()
        answers = sum((client.result() for client in clients), Counter[int | str]())
    peaks = [max(memory[first : first + 10]) for first in range(0, 100, 10)]
    unanswered = answers.pop("unanswered", 0)
    return f"statuses {dict(answers)}, {unanswered} unanswered; most MB in each tenth of the time: {peaks}"


def tiny_images(folder: Path, images: int) -> Path:
    folder.mkdir()
    for number in range(images):
        Image.new("RGB", (8, 8), (number % 256, number // 256 % 256, 0)).save(folder / f"{number:06}.bmp")
    return folder


def kill(given: argparse.Namespace, files: list[Path]) -> str:
    confirmed: dict[int, str] = {}  # By revision.

    def edit(id: int) -> None:
        with closing(Client(server)) as client, suppress(OSError, http.client.HTTPException):
            (item,) = client.call("GET", f"/api/items?id={id}")[1]
            for number in count():
                change = {"captions": [f"edit {number} of {id}"], "revision": item["revision"]}
                status, item = client.call("PUT", f"/api/items/{id}", json.dumps(change).encode())
                assert status == 200
                confirmed[item["revision"]] = change["captions"][0]

    with tempfile.TemporaryDirectory() as scratch:
        folder, path = tiny_images(Path(scratch, "images"), EDITORS), Path(scratch, "review.db")
        for _ in range(given.rounds):
            with serving(given.model, folder, "--db", path) as server, ThreadPoolExecutor(EDITORS) as pool:
                editors = pool.map(edit, range(1, EDITORS + 1))
                time.sleep(random.uniform(2, 3))
                server.process.kill()
                list(editors)
        with closing(Database(path)) as database:
            stored = {id: json.loads(own)[0] for id, own in database.select("SELECT id, captions FROM changes")}
            health = database.select("PRAGMA integrity_check")[0][0]
    lost = sum(stored.get(revision) != caption for revision, caption in confirmed.items())
    return f"{given.rounds} kills, {len(confirmed)} confirmed edits, {lost} lost; the file is {health}"


def gallery(given: argparse.Namespace, files: list[Path]) -> str:
    generator, real = np.random.default_rng(0), next(Captioner.load(given.model).stream(files[0], embedding=True))
    assert isinstance(real, Caption) and real.embedding is not None
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny_images(Path(scratch, "images"), given.collection)
        # With a folder of sidecars, ExifTool does not go through every image meanwhile.
        arguments = given.model, folder, "--captions", folder, "--db", Path(scratch, "a.db")
        with serving(*arguments) as server, closing(Client(server)) as client:
            while client.call("GET", "/api/progress")[1]["waiting"] == given.collection:
                time.sleep(0.5)
        with closing(Database(arguments[-1])) as database:
            store, dim = Store(database, database.select("SELECT max(model) FROM items")[0][0]), len(real.embedding)
            made_up = (Caption(real.text, generator.random(), embedding=generator.normal(size=dim)) for _ in count())
            store.add_captions(zip(store.ids("waiting"), made_up, strict=False))
            for id in store.ids()[::100]:
                store.change(Change(id, ["a checked caption"], True, 0))
        paths = {
            "progress": "progress",
            "a page": "items?" + "&".join(f"id={id}" for id in range(1, 61)),
            "by name": "find",
            "by worth": "find?order=worth",
            "words": "find?words=checked",
            "a scan before an export": "training",
        }
        with serving(*arguments) as server, closing(Client(server)) as client:
            times = {
                name: median(timed(client.call, "GET", f"/api/{path}")[1] for _ in range(3))
                for name, path in paths.items()
            }
        megabytes = arguments[-1].stat().st_size >> 20
    return f"{given.collection:,} images, {megabytes} MB: " + ", ".join(
        f"{n} {1000 * t:.0f} ms" for n, t in times.items()
    )


def main() -> None:
    parts = {part.__name__: part for part in (throughput, latency, overload, kill, gallery)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--images", type=int, default=128, help="How many of the folder's; at least 16.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--collection", type=int, default=50_000)
    given = parser.parse_args()
    files = find_images(given.folder)[: given.images]
    for name in given.parts:
        print(f"{name}: {parts[name](given, files)}", flush=True)


if __name__ == "__main__":
    main()
