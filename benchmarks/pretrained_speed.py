"""Pretrained networks against transformers, peft and llama.cpp. Loading a model and making its graphs do not count.

python benchmarks/pretrained_speed.py caption [--images 200] [--ours general general-fast int8 fp32 bf16]
                                              [--llama-cpp LLAMA_SERVER MODEL.gguf MMPROJ.gguf]
python benchmarks/pretrained_speed.py tune [--images 8] [--precisions fp32]
python benchmarks/pretrained_speed.py features [--images 64]

caption   From Flickr8k's files to text, with the same weights and threads. The peers see one square of 512 pixels, and
          search greedily for at most 30 tokens. A precision in --ours does that same work, and a short name runs as a
          user gets it. The contenders take turns, a batch of 20 at a time.
tune      One LoRA epoch from files, with five captions an image and two images an update.
features  best/custom's features of UCM's tiles, from files to the store, in int8 and in fp32.
"""

import argparse
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the commands do, before torch is imported.

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image
from timing import best_rate, timed
from transformers import AutoModelForImageTextToText, AutoProcessor

import modcap
from modcap.config.load import read_shipped
from modcap.config.stages import resolve
from modcap.data.audit import read_splits
from modcap.data.features import stored_features
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.engine.plan import fitted_to_data, keyed, with_data
from modcap.engine.runner.runner import fit
from modcap.inference.backends.loading import SHORT_NAMES, load_model
from modcap.metrics.intervals import ImageScores, interval_of_mean
from modcap.models.pretrained import use_int8
from modcap.registry import BACKBONES, DATASETS, SEARCHES
from modcap.search.beam import BeamSearch
from modcap.utils.devices import Compute

PEER, CPU = "transformers fp32", torch.device("cpu")
DECODER = read_shipped("vlm/published", {})["model"]["decoder"]
WEIGHTS, PROMPT = DECODER["weights"], DECODER["prompt"]
BATCH, TOKENS, RANK = 20, 30, 16


@SEARCHES.register_module()
class PlainGreedy(BeamSearch):
    """Greedy search as the peers have it: a limit in tokens, and none of our rules on words."""

    def __init__(self, vocabulary: Any) -> None:
        super().__init__(beam_size=1, vocabulary=vocabulary)
        self.max_tokens = TOKENS

    def allowed(self, log_probs: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        return log_probs if words.shape[1] < TOKENS else super().allowed(log_probs, words)


@HOOKS.register_module()
class EpochClock(Hook):
    """Keeps the ``seconds`` of the last epoch of training."""

    seconds = 0.0

    def before_train_epoch(self, runner: Any) -> None:
        self.start = time.perf_counter()

    def after_train_epoch(self, runner: Any) -> None:
        EpochClock.seconds = time.perf_counter() - self.start


class Transformers:
    """The model as its publisher shows it used, in fp32, with the splitting of images turned off."""

    def __init__(self) -> None:
        self.processor = AutoProcessor.from_pretrained(WEIGHTS, do_image_splitting=False, size={"longest_edge": 512})
        self.model: Any = AutoModelForImageTextToText.from_pretrained(WEIGHTS, dtype=torch.float32)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
        self.prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)

    def inputs(self, files: Sequence[Path], texts: Sequence[str]) -> Any:
        images = [[Image.open(file).convert("RGB")] for file in files]
        return self.processor(text=list(texts), images=images, padding=True, return_tensors="pt")

    def caption(self, files: Sequence[Path]) -> list[str]:
        said = []
        for first in range(0, len(files), BATCH):
            inputs = self.inputs(batch := files[first : first + BATCH], [self.prompt] * len(batch))
            tokens = self.model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
            said += self.processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return said

    def tune(self, records: Sequence[Record], precision: str) -> None:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(self.model, LoraConfig(r=RANK, target_modules=r".*text_model.*_proj")).train()
        optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], fused=True)
        prompt_tokens = self.inputs([records[0].image], [self.prompt])["input_ids"].shape[1]
        self.processor.tokenizer.padding_side = "right"
        for first in range(0, len(records), 2):
            pairs = [(record.image, text) for record in records[first : first + 2] for text in record.captions]
            inputs = self.inputs([p[0] for p in pairs], [f"{self.prompt} {p[1]}<end_of_utterance>" for p in pairs])
            wanted = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)[:, prompt_tokens:]
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                logits = model(**inputs, use_cache=False, logits_to_keep=wanted.shape[1] + 1).logits[:, :-1]
            torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), wanted.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    def operations(self, said: Sequence[str], files: Sequence[Path]) -> float:
        """The multiplications and additions in the matrix products that tuning on these files' captions needs.

        That takes two passes through the language model: forward, and back through its frozen weights.
        """
        parts, vision = self.model.model, self.model.config.vision_config

        def weights(module: torch.nn.Module) -> int:
            return sum(own.numel() for own in module.parameters() if own.ndim > 1)

        patches, prefix = (vision.image_size // vision.patch_size) ** 2, self.inputs(files[:1], [self.prompt]).input_ids
        attention = 2 * patches * vision.hidden_size * vision.num_hidden_layers
        seeing = patches * (weights(parts.vision_model.encoder) + attention)
        seeing += self.processor.image_seq_len * weights(parts.connector)
        layers, tokens = weights(parts.text_model.layers), sum(map(len, self.processor.tokenizer(said).input_ids))
        writing = (tokens + len(said)) * (layers + weights(self.model.lm_head))
        return 2 * (len(files) * seeing + 2 * (len(files) * (prefix.numel() - 1) * layers + writing))


@contextmanager
def llama_cpp(
    image_tokens: int, server: str, model: str, projector: str
) -> Iterator[Callable[[Sequence[Path]], list[str]]]:
    """Its server on loopback, with as many slots as the others have rows in a batch."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} --parallel {BATCH} --ctx-size 8192"

    def ask(file: Path) -> str:
        image = {"url": "data:image/jpeg;base64," + base64.b64encode(file.read_bytes()).decode()}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": PROMPT}]
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": TOKENS}
        request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
        answer = json.load(urlopen(request))
        if answer["usage"]["prompt_tokens"] >= 2 * image_tokens:
            sys.exit("llama.cpp saw more than one square. docs/performance.md says how to turn its slicing off.")
        return answer["choices"][0]["message"]["content"]

    command = [server, "--model", model, "--mmproj", projector, "--cache-ram", "0", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, ThreadPoolExecutor(BATCH) as pool:
        try:
            while process.poll() is None:
                try:
                    urlopen(f"http://127.0.0.1:{port}/health")
                    break
                except URLError:
                    time.sleep(0.2)
            yield lambda files: list(pool.map(ask, files))
        finally:
            process.terminate()


def ours(name: str) -> Callable[[Sequence[Path]], list[str]]:
    """A short name as it is, or the peers' work in a precision."""
    if name in SHORT_NAMES:
        backend = load_model(name, "cpu", None)
    else:
        backend = load_model(f"hf:{WEIGHTS}", "cpu", name)
        backend.search = {"type": "PlainGreedy"}
    captioner = modcap.Captioner(backend)
    return lambda files: [own.text for own in captioner.caption(files, batch_size=BATCH)]


def caption(records: Sequence[Record], given: argparse.Namespace) -> None:
    files, peer = [record.image for record in records], Transformers()
    contenders = {PEER: peer.caption} | {name: ours(name) for name in given.ours}
    said, seconds = defaultdict[str, list[str]](list), defaultdict[str, float](float)
    with ExitStack() as servers:
        if given.llama_cpp:
            contenders["llama.cpp"] = servers.enter_context(llama_cpp(peer.processor.image_seq_len, *given.llama_cpp))
        for work in contenders.values():
            work([given.spare[0].image])
        for first in range(0, len(files), BATCH):
            for name, work in contenders.items():
                texts, took = timed(work, files[first : first + BATCH])
                said[name] += [text.strip() for text in texts]
                seconds[name] += took
    print(f"{len(files)} images, {torch.get_num_threads()} threads")
    cider = {name: 100 * ImageScores(own, [record.captions for record in records]).cider for name, own in said.items()}
    for name, took in seconds.items():
        same = sum(own == wanted for own, wanted in zip(said[name], said[PEER], strict=True))
        low, high = interval_of_mean(cider[name] - cider[PEER])
        score = f"CIDEr {cider[name].mean():.1f}, {low:+.1f} to {high:+.1f} from transformers'"
        ratios = ", ".join(f"{seconds[own] / took:.2f} x {own}" for own in (PEER, "llama.cpp") if own in seconds)
        print(f"{name}: {took:.1f} s, {ratios}; {same} same captions, {score}")


def features(records: Sequence[Record], given: argparse.Namespace) -> None:
    spec, seconds = read_shipped("best/custom", {})["model"]["backbone"], defaultdict[str, float](float)
    backbones = {precision: BACKBONES.build(spec) for precision in ("fp32", "int8")}
    for backbone in backbones.values():
        backbone.load_pretrained()
    use_int8(backbones["int8"])
    for half in (records[::2], records[1::2]):
        for precision, backbone in backbones.items():
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["MODCAP_CACHE"] = scratch
                seconds[precision] += timed(stored_features, backbone, half, Compute(CPU, precision), Rendering())[1]
    times = ", ".join(f"{precision} {took:.1f} s" for precision, took in seconds.items())
    print(f"{len(records)} tiles: {times}, ratio {seconds['fp32'] / seconds['int8']:.2f}")


def our_epoch(data: Path, precision: str) -> float:
    """The seconds of extracting the training images' features, and of the epoch up to its validation."""
    options = {"precision": precision, "train_cfg.max_epochs": 1, "lora.rank": RANK, "dataset.annotations": str(data)}
    stage = resolve("vlm/custom", options | {"custom_hooks": [{"type": "EpochClock"}]})
    stage = keyed(fitted_to_data(with_data(stage)))
    task = stage.task(stage.settings, stage.splits, Compute(CPU, precision))
    _, extracting = timed(task.store_features, {"train": stage.splits["train"]})
    fit(task, stage.name, data.parent / "logs", data.parent / "checkpoint.pt")
    return extracting + EpochClock.seconds


def tune(records: Sequence[Record], given: argparse.Namespace) -> None:
    rows = [(record, "train") for record in records] + [(record, "val") for record in given.spare]
    lines = [json.dumps({"image": str(r.image), "caption": r.captions, "split": split}) for r, split in rows]
    captions = [text for record in records for text in record.captions]
    operations = Transformers().operations(captions, [record.image for record in records])
    for precision in given.precisions:
        _, theirs = timed(Transformers().tune, records, precision)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MODCAP_CACHE"] = scratch
            (data := Path(scratch, "captions.jsonl")).write_text("\n".join(lines), encoding="utf-8")
            took = our_epoch(data, precision)
        print(f"{precision}: transformers and peft {theirs:.1f} s, modcap {took:.1f} s, ratio {theirs / took:.2f}")
        print(f"modcap is at {operations / best_rate(CPU) / took:.0%} of the fp32 limit")


def main() -> None:
    jobs = {"caption": caption, "tune": tune, "features": features}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--ours", nargs="+", default=["general"], help="Short names, and precisions for equal work.")
    parser.add_argument("--precisions", nargs="+", default=["fp32"], help="Add bf16 on a processor that has it.")
    parser.add_argument("--llama-cpp", nargs=3, metavar=("LLAMA_SERVER", "MODEL", "MMPROJ"))
    given = parser.parse_args()
    validation = read_splits(DATASETS.build({"type": "UCM" if given.job == "features" else "Flickr8k"}))["val"]
    given.spare = validation[-2:]  # To warm up and to validate on.
    jobs[given.job](validation[: given.images], given)


if __name__ == "__main__":
    main()
