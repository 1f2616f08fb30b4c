"""modcap's own speed, on generated inputs and random weights. It needs no data and no download.

python benchmarks/speed_generated.py [--device cuda] [--precisions fp32 bf16 fp16] [--rounds 5] [--small]

The first five rows are those of speed.py. The others have SmolVLM-256M's shape, and need the hf extra. Each row is
printed when it is done, as images a second and, on a GPU, the peak memory.
"""

import argparse
import copy
import gc
import random
import string
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from speed_ours import Ours, update
from speed_work import BEAM, IMAGES, SAMPLES, STEPS, WORDS, Work
from timing import Job, seconds

from modcap.data.batches import caption_rows
from modcap.data.records import Record
from modcap.models.cpu import PackedWeights
from modcap.models.folder import build_model
from modcap.models.pretrained import to_device
from modcap.models.vlm.language_model import LoRA
from modcap.objectives.cross_entropy import CrossEntropy
from modcap.search.beam import BeamSearch
from modcap.structures import Batch, Visual, map_tensors
from modcap.text.subwords import Subwords
from modcap.utils.devices import Compute, pick_device

_CAPTION_WORDS = 11
_SMOLVLM: dict[str, Any] = {
    "text": dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9),
    "vision": dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12),
    "image_size": 512,
    "tokens": 49152,
}
_SMALL: dict[str, Any] = {
    "text": dict(hidden_size=24, intermediate_size=24, num_hidden_layers=2, num_attention_heads=3),
    "vision": dict(hidden_size=24, intermediate_size=24, num_hidden_layers=1, num_attention_heads=3),
    "image_size": 128,
    "tokens": 1000,
}
_PATCH, _JOINED = 16, 4  # A token stands for 4 x 4 patches of 16 x 16 pixels.


def random_words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def random_records(words: list[str], count: int) -> list[Record]:
    def caption() -> str:
        return " ".join(random.choices(words, k=_CAPTION_WORDS))

    return [Record(number, Path(), tuple(caption() for _ in range(SAMPLES))) for number in range(count)]


class VisionLanguage:
    """The jobs of a vision-language model with random weights. Each job has its own copy of them on the device."""

    def __init__(self, shape: dict[str, Any]) -> None:
        words = random_words(shape["tokens"] // 2)
        self.vocabulary = Subwords(size=shape["tokens"])
        self.vocabulary.fit(words)
        self.records, self.side = random_records(words, IMAGES), shape["image_size"]
        text = dict(model_type="llama", num_key_value_heads=3, vocab_size=len(self.vocabulary), eos_token_id=2)
        architecture = {
            "model_type": "idefics3",
            "scale_factor": _JOINED,
            "pad_token_id": None,
            "text_config": shape["text"] | text,
            "vision_config": shape["vision"] | {"image_size": self.side, "patch_size": _PATCH},
        }
        random_weights = {"weights": None, "architecture": architecture}
        spec = {
            "type": "CaptionModel",
            "backbone": {"type": "VisionTower", **random_weights},
            "encoder": {"type": "Identity"},
            "decoder": {"type": "LanguageModel", "template": "<image>{prompt}\n", **random_weights},
        }
        self.model = build_model(spec, self.vocabulary).eval()

    def features(self, compute: Compute, images: int) -> Job:
        tower = to_device(copy.deepcopy(self.model.backbone), compute, trains=False)
        pixels = torch.randint(256, (images, 3, self.side, self.side), dtype=torch.uint8)
        return _inference(lambda: tower(compute.put(pixels)), tower, compute)

    def beam(self, compute: Compute, images: int) -> Job:
        decoder = to_device(copy.deepcopy(self.model.decoder), compute, trains=False)
        search = BeamSearch(BEAM, min_length=STEPS, no_repeat_ngram=3, one_sentence=True, vocabulary=self.vocabulary)
        search.max_tokens = STEPS - 1  # So every caption has as many steps, whatever its words.
        return _inference(partial(search, decoder, self._batch(compute, images).visual), decoder, compute)

    def lora(self, compute: Compute, images: int) -> Job:
        model = copy.deepcopy(self.model)
        LoRA(model.decoder).attach()
        return update(to_device(model, compute, trains=True), CrossEntropy(), self._batch(compute, images), compute)

    def _batch(self, compute: Compute, images: int) -> Batch:
        cells = self.side // _PATCH // _JOINED
        visual = Visual(torch.randn(images, cells**2, self.model.backbone.dim), cells, cells)
        captions = [[self.vocabulary.encode(text)[:STEPS] for text in own.captions] for own in self.records[:images]]
        return map_tensors(compute.put, Batch(torch.arange(images), visual, None, *caption_rows(captions)))


def _inference(work: Job, model: torch.nn.Module, compute: Compute) -> Job:
    packed = PackedWeights(model.parameters())

    def job() -> None:
        with torch.no_grad(), compute.autocast(), packed.in_use():
            work()

    return job


def rows(device: torch.device, small: bool) -> dict[str, tuple[int, Callable[[Compute], Job]]]:
    """Give each row's number of images, and the function that makes its job."""
    random.seed(0)
    work = Work(device, random_records(random_words(WORDS), 1000))
    vlm = VisionLanguage(_SMALL if small else _SMOLVLM)
    ours = partial(Ours, work, dim=16) if small else partial(Ours, work)
    return {
        "Transformer training step": (IMAGES, lambda compute: ours(compute, lstm=False).train()),
        "Transformer beam search": (IMAGES, lambda compute: ours(compute, lstm=False).beam()),
        "LSTM training step": (IMAGES, lambda compute: ours(compute, lstm=True).train()),
        "LSTM beam search": (IMAGES, lambda compute: ours(compute, lstm=True).beam()),
        "Self-critical step": (IMAGES, lambda compute: ours(compute, lstm=False).self_critical()),
        "Vision tower": (8, partial(vlm.features, images=8)),
        "Language model's beam search": (8, partial(vlm.beam, images=8)),
        "LoRA step, 2 images": (2, partial(vlm.lora, images=2)),
        "LoRA step, 16 images": (16, partial(vlm.lora, images=16)),
    }


def cell(images: int, make_job: Callable[[Compute], Job], compute: Compute, rounds: int) -> str:
    is_gpu = compute.device.type == "cuda"
    if is_gpu:
        gc.collect()  # The last cell's model must not count.
        torch.cuda.reset_peak_memory_stats(compute.device)
    try:
        speed = f"{images / seconds({'job': make_job(compute)}, rounds, compute.device)['job']:.1f}"
    except torch.OutOfMemoryError:
        return "too little memory"
    return f"{speed} ({torch.cuda.max_memory_allocated(compute.device) / 1e9:.1f} GB)" if is_gpu else speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "fp16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="Shrink the models. That tries the script, and no more.")
    options = parser.parse_args()
    device = pick_device(options.device, make_current=True)
    computes = [Compute(device, precision) for precision in options.precisions]
    print(f"| Images a second | {' | '.join(options.precisions)} |\n|---|{'---:|' * len(computes)}")
    for name, (images, make_job) in rows(device, options.small).items():
        cells = [cell(images, make_job, compute, options.rounds) for compute in computes]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
