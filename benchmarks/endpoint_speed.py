"""Compare a caption job's throughput through an endpoint with a bare client's, at the same number of requests at once.

python benchmarks/endpoint_speed.py FOLDER [--endpoint URL --model NAME] [--images 96] [--at-once 4] [--rounds 3]

The bare client is the openai library in threads. It sends the same requests, with its pictures encoded beforehand, and
keeps nothing. The job opens its client, reads the files, and writes its journal and a CSV. The two take turns.
Without --endpoint, a stand-in answers after a time that is log-normal, and the same for a picture whoever sends it.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import openai

from modcap import Captioner
from modcap.data.images.picture import Picture, find_images
from modcap.inference.backends.endpoint import PROMPTS
from modcap.inference.job import Job
from modcap.inference.types import Options

MEDIAN_SECONDS, SPREAD = 0.5, 0.4


class StandIn(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(MEDIAN_SECONDS * random.Random(str(request["messages"])).lognormvariate(0, SPREAD))
        answer = json.dumps({"choices": [{"message": {"content": "A picture."}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def stand_in() -> Iterator[str]:
    """Serve in a process of its own, and give the address."""
    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            process.terminate()


def clients(endpoint: str, model: str, files: list[Path], at_once: int) -> dict[str, Callable[[int], object]]:
    """Give the two clients, each as a function that captions the first so many files."""
    backend = Captioner.load(f"openai:{model}", endpoint=endpoint).backend
    urls = [backend.read(Picture(file), backend.prepare(Options())) for file in files]
    client = openai.OpenAI(base_url=endpoint, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

    def ask(url: str) -> object:
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPTS["short"]}]
        messages: Any = [{"role": "user", "content": content}]
        return client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=4096)

    def bare(count: int) -> object:
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(ask, urls[:count]))

    def job(count: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            images, output = list(map(str, files[:count])), Path(folder) / "captions.csv"
            Job(f"openai:{model}", images, output=output, batch_size=at_once, loading={"endpoint": endpoint}).run()

    return {"bare": bare, "modcap": job}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--endpoint")
    parser.add_argument("--model", default="any")
    parser.add_argument("--images", type=int, default=96)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    files, ratios = find_images(given.folder)[: given.images], []
    with nullcontext(given.endpoint) if given.endpoint else stand_in() as endpoint:
        both = clients(endpoint, given.model, files, given.at_once)
        for client in both.values():
            client(1)  # The library imports much at its first request.
        for number in range(given.rounds):
            rates = {}
            for name in sorted(both, reverse=number % 2 == 1):
                start = time.perf_counter()
                both[name](len(files))
                rates[name] = len(files) / (time.perf_counter() - start)
            ratios.append(rates["modcap"] / rates["bare"])
            print(", ".join(f"{name} {rate:.2f} images/s" for name, rate in rates.items()), flush=True)
    low, median, high = (100 * pick(ratios) for pick in (min, statistics.median, max))
    print(f"modcap has {median:.1f} % of the bare client's throughput ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
