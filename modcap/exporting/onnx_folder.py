"""Writes a model as ONNX graphs, with the script and the data that turn files into captions without torch."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modcap.errors import ExportError
from modcap.exporting import caption
from modcap.exporting.graphs import (
    Choose,
    Features,
    Sources,
    by_image,
    decoder_graphs,
    language_model_graphs,
    save,
    tensors_in,
)
from modcap.inference.backends.model import ModelBackend
from modcap.models.backbones.base import Backbone
from modcap.models.baselines import NearestNeighbours
from modcap.models.caption import CaptionModel
from modcap.models.onnx.exporter import Trace
from modcap.models.vlm.image_processor import Resizing
from modcap.models.vlm.language_model import LanguageModel
from modcap.models.vlm.vision_tower import VisionTower
from modcap.search.beam import BeamSearch
from modcap.search.options import with_options
from modcap.search.retrieval import Retrieval
from modcap.text.tokenizer import ABBREVIATIONS
from modcap.text.vocabulary import SPECIAL, START, UNKNOWN, Vocabulary
from modcap.utils.console import log, track
from modcap.utils.files import write_json

_MOST_TOWERS = 8
_GRAPHS = ["backbone", "start", "step", "choose", "embedding", "layers", "classifier"]
_GRAPHS += [f"tower_{number}" for number in range(_MOST_TOWERS)]
_GRAPH_FILES = [f"{name}.onnx{end}" for name in _GRAPHS for end in ("", ".data")]
FILES = (*_GRAPH_FILES, "tokens.json", "candidates.json", "requirements.txt", "caption.py", "settings.json")

_REQUIREMENTS = "numpy>=1.26.4,<3\nonnxruntime>=1.32,<2\npillow>=12,<14\n"


def write(backend: ModelBackend, folder: Path) -> None:
    """Write the model into an empty folder, or raise ``ExportError`` if ONNX cannot hold it."""
    model, search = backend.model, backend.build_search(backend.search)
    backbone, features = _backbone(model), Features(model)
    rendering = {"bands": backend.rendering.bands, "stretch": backend.rendering.stretch}
    settings: dict[str, Any] = {"rendering": rendering, "resizing": _resizing(backbone)}

    pixels = _example_pixels(2, backbone.image_size)
    with torch.no_grad():
        visual = features.see(pixels)
    if len(features.towers) > _MOST_TOWERS:
        raise ExportError(f"an export in int8 holds up to {_MOST_TOWERS} backbones. Add --precision fp32.")
    if visual.regions is not None:
        raise ExportError(
            "this model cannot be exported: its backbone gives regions, and an export reads a grid alone."
        )
    graphs: Sources = {f"tower_{number}": tower for number, tower in enumerate(features.towers)}
    graphs["backbone"] = features.trace(pixels)
    if type(search) is Retrieval:
        table = search.table()
        write_json(folder / "candidates.json", table.captions)
        graphs["choose"] = by_image(Choose(table), {"features": visual.leading}, ["scores"])
    else:
        write_json(folder / "tokens.json", _tokens(backend.vocabulary))
        if isinstance(model.decoder, LanguageModel):
            own, settings["decoder"] = language_model_graphs(model.encoder, model.decoder, visual)
        else:
            own, settings["decoder"] = decoder_graphs(model, visual)
        graphs |= own
        settings["search"] = _beam_search(backend)

    for name, source in track(graphs.items(), "Making the graphs"):
        save(source, folder / f"{name}.onnx")
    write_json(folder / "settings.json", {"graphs": list(graphs)} | settings)
    (folder / "requirements.txt").write_text(_REQUIREMENTS)
    shutil.copyfile(caption.__file__, folder / "caption.py")
    _compare(folder, graphs, features.trace(_example_pixels(3, backbone.image_size)).inputs)
    if type(search) not in (BeamSearch, Retrieval):
        log(
            f"This model's own search is {type(search).__name__}, and caption.py has beam search in its place. "
            "It gives the captions of `modcap caption --search BeamSearch`."
        )


def _backbone(model: CaptionModel) -> Backbone:
    """Give the model's one backbone, after refusing the kinds of model that no graph can hold."""
    if model.regions is not None or model.backbone is None:
        reason = "it reads a detector's regions, and an export reads a grid alone. Train it with model.regions=None"
    elif isinstance(model, NearestNeighbours):
        reason = "its neighbours vote on a caption in Python. Train instant/custom, which also repeats captions"
    elif type(model.backbone).read not in (Backbone.read, VisionTower.read):
        name = type(model.backbone).__name__
        reason = f"its backbone, {name}, reads images in a way of its own, which caption.py lacks"
    else:
        return model.backbone
    raise ExportError(f"this model cannot be exported: {reason}.")


def _resizing(backbone: Backbone) -> dict[str, Any]:
    resizing = backbone.resizing if isinstance(backbone, VisionTower) else Resizing(Image.Resampling.BICUBIC)
    return {"side": backbone.image_size} | asdict(resizing)


def _tokens(vocabulary: Vocabulary) -> list[str]:
    """Give each token's bytes as text. Where every token is a word, each begins with a space."""
    pieces = vocabulary.pieces
    if pieces is None:
        words = (vocabulary.decode([token]) for token in range(len(SPECIAL), len(vocabulary)))
        pieces = [b""] * len(SPECIAL) + [f" {word}".encode() for word in words]
    return [piece.decode("latin-1") for piece in pieces]


def _beam_search(backend: ModelBackend) -> dict[str, Any]:
    """Give the settings of the search that ``--search BeamSearch`` would make of the model's own."""
    search = backend.build_search(with_options(backend.search, {"search": "BeamSearch"}))
    if search.sentences:
        raise ExportError("an export's caption.py has no rule for search.sentences. Train with it left out.")
    names = ("beam_size", "length_penalty", "min_length", "max_length", "no_repeat_ngram", "one_sentence")
    return {name: getattr(search, name) for name in names} | {
        "subwords": backend.vocabulary.pieces is not None,
        "abbreviations": ABBREVIATIONS,
        "prefix": " ".join(search.prefix.split()),
        "prefix_tokens": backend.vocabulary.encode(search.prefix),
    }


def _example_pixels(images: int, side: int) -> Tensor:
    """Make smooth pictures of random colours, as bytes ``(images, 3, side, side)``."""
    coarse = np.random.default_rng(images).integers(256, size=(images, 6, 6, 3), dtype=np.uint8)
    pictures = np.stack([np.asarray(Image.fromarray(own).resize((side, side))) for own in coarse])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous()


@torch.no_grad()
def _compare(folder: Path, graphs: Sources, inputs: Mapping[str, Tensor]) -> None:
    """Refuse graphs that do not compute what torch does, on other images and sizes than they were traced with."""

    def run(name: str, *inputs: Tensor) -> list[Tensor]:
        trace = graphs[name]
        assert isinstance(trace, Trace)
        expected = tensors_in(trace.module(*inputs))
        try:
            results = caption.Graph(folder / f"{name}.onnx")(*(tensor.numpy() for tensor in inputs))
        except Exception as error:  # ONNX Runtime's errors have no narrower base.
            raise ExportError(f"ONNX Runtime cannot run this model's {name}.onnx: {error}") from error
        if not all(map(_is_close, map(torch.from_numpy, results), expected)):
            raise ExportError(
                f"this model cannot be exported: its {name}.onnx computes something else than torch does. "
                "A part of it may draw random numbers, or keep a state outside its tensors."
            )
        return expected

    (features,) = run("backbone", *inputs.values())
    state = run("choose" if "choose" in graphs else "start", features)
    if isinstance(step := graphs.get("step"), Trace):
        count = sum(name.startswith("shared") for name in step.inputs)
        shared, own = state[:count], state[count:]
        for tokens in (torch.tensor([START]), torch.tensor([UNKNOWN, len(SPECIAL)])):
            beams = [tensor.repeat_interleave(len(tokens), dim=1) for tensor in own]
            _, *own = run("step", tokens.repeat(len(features), 1), *shared, *beams)


def _is_close(result: Tensor, expected: Tensor) -> bool:
    if result.shape != expected.shape:
        return False
    result, expected = (tensor.float().nan_to_num().clamp(-1e3, 1e3) for tensor in (result, expected))
    return bool((result - expected).norm() <= 1e-3 * expected.norm() + 1e-6)
