"""The graphs of an ONNX export, as torch modules that take and give plain tensors.

``backbone`` gives an image's features. ``start`` turns them into the decoder's state, and ``step`` reads one token for
each beam. The closed-form model has ``choose`` in place of these two. A language model names its own graphs, and its
``start`` only gives the prefix that they read.
"""

import builtins
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import onnx_ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.data.features import as_stored
from modcap.errors import ConfigError, ExportError
from modcap.models.backbones.base import Backbone
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import State
from modcap.models.onnx.exporter import Trace, save_graph
from modcap.models.onnx.runtime import Graph
from modcap.models.regression import CandidateTable
from modcap.models.vlm.language_model import LanguageModel
from modcap.models.vlm.vision_tower import VisionTower
from modcap.structures import Visual, map_tensors
from modcap.text.vocabulary import START
from modcap.utils.nested import walk

T = TypeVar("T")
Sources = dict[str, Trace | Graph]  # What each of an export's graphs is made from.
Settings = dict[str, Any]

_BEAMS = 3  # In the example that is traced.


def save(source: Trace | Graph, file: Path) -> None:
    """Trace a network into ``file``, or copy there a graph that the model runs already."""
    if isinstance(source, Graph):
        save_graph(onnx_ir.load(source.file), file)
        return
    try:
        with _varying_lengths():
            graph = source.to_onnx()
    except ConfigError as error:
        raise ExportError(_failure(error, source.module)) from error
    save_graph(graph, file)


class Features(nn.Module):
    """The backbone's grid, which is rounded as stored features are if the model was trained on those.

    Attributes:
        towers: The int8 graphs that the backbone runs. They are exported as they are, as a new trace would round
            otherwise. So their results are inputs of this graph.
    """

    def __init__(self, model: CaptionModel) -> None:
        super().__init__()
        assert model.backbone is not None
        self.backbone: Any = model.backbone
        self.is_frozen = not model.train_backbone
        self._in_int8 = [part for part in self.backbone.modules() if isinstance(part, Backbone) and part.graphs]
        self.towers = [graph for part in self._in_int8 for graph in part.graphs.values()]

    def see(self, pixels: Tensor) -> Visual:
        visual = self.backbone(pixels)
        return as_stored(visual) if self.is_frozen else visual

    def forward(self, pixels: Tensor, *seen: Tensor) -> Tensor | None:
        """``pixels`` are bytes ``(images, 3, side, side)``, and the result is ``(images, positions, dim)``."""
        results = iter(seen)
        given = SimpleNamespace(each=lambda _: next(results))
        stand_ins = {part: dict.fromkeys(part.graphs, given) for part in self._in_int8}
        if isinstance(self.backbone, VisionTower) and not self.towers:
            # Its own loop over the images would fix their number.
            stand_ins[self.backbone] = {"tower": SimpleNamespace(each=self.backbone._tokens)}
        with ExitStack() as stack:
            for part, graphs in stand_ins.items():
                stack.enter_context(mock.patch.object(part, "graphs", graphs))
            return self.see(pixels).grid

    def trace(self, pixels: Tensor) -> Trace:
        seen = {f"tower_{number}": tower.each(pixels) for number, tower in enumerate(self.towers)}
        return by_image(self, {"pixels": pixels} | seen, ["features"])


class Start(nn.Module):
    """The encoder, and the decoder's first state for a grid of this height and width."""

    def __init__(self, model: CaptionModel, height: int, width: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.shape = model.encoder, model.decoder, (height, width)

    def state(self, features: Tensor) -> State:
        return self.decoder.start(self.encoder(Visual(features, *self.shape)))

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """Give the shared tensors, ``(images, ...)``, and then those of each image's one beam, ``(images, 1, ...)``."""
        state = self.state(features)
        # ONNX cannot reshape an empty tensor as torch does, so a cache that begins empty is made anew.
        own = [torch.zeros(x.shape, dtype=x.dtype) if 0 in x.shape[1:] else x for x in tensors_in(state.own)]
        return *tensors_in(state.shared), *(x[:, None] for x in own)


class Step(nn.Module):
    """The decoder's step, for states that are nested as ``example`` is."""

    def __init__(self, model: CaptionModel, example: State) -> None:
        super().__init__()
        self.decoder, self.shared = model.decoder, len(tensors_in(example.shared))
        self.nest: Callable[[Sequence[Tensor]], State] = lambda tensors: _with_tensors(example, tensors)

    def forward(self, tokens: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Read ``tokens``, ``(images, beams)``. Give ``(images, beams, vocabulary)``, then the beams' new tensors."""
        shared, own = state[: self.shared], [tensor.flatten(0, 1) for tensor in state[self.shared :]]
        logits, after = self.decoder.step(self.nest([*shared, *own]), tokens.flatten())
        return tuple(rows.unflatten(0, tokens.shape) for rows in (logits.log_softmax(dim=-1), *tensors_in(after.own)))


class Prefix(nn.Module):
    """The encoder, and the embeddings that a language model reads before a caption. A learned prompt is among them."""

    def __init__(self, encoder: nn.Module, decoder: LanguageModel, height: int, width: int) -> None:
        super().__init__()
        self.encoder, self.project, self.shape = encoder, decoder.project, (height, width)
        before, after = (torch.tensor(tokens, dtype=torch.long) for tokens in decoder._prompt_tokens())
        self.before = nn.Buffer(decoder._embed(before).detach())
        self.after = nn.Buffer(decoder._embed_prompt(after[:-1]).detach())

    def forward(self, features: Tensor) -> Tensor:
        """``features`` are ``(images, positions, dim)``, and the result is ``(images, tokens, the model's width)``."""
        image = self.project(self.encoder(Visual(features, *self.shape)).grid)
        before, after = (text.expand(len(image), -1, -1) for text in (self.before, self.after))
        return torch.cat([before, image, after], dim=1)


class Choose(nn.Module):
    """The closed-form model, which scores each of its training captions for an image."""

    def __init__(self, table: CandidateTable) -> None:
        super().__init__()
        self.sharpness = table.sharpness
        arrays = table.mean, table.spread, table.landmarks, table.shares
        self.mean, self.spread, self.landmarks, self.shares = (nn.Buffer(torch.tensor(own)) for own in arrays)

    def forward(self, features: Tensor) -> Tensor:
        """``features`` are ``(images, positions, dim)``, and the result is ``(images, captions)``."""
        summary = F.normalize(features.mean(dim=1), dim=-1)
        keys = F.normalize((summary - self.mean) / self.spread, dim=-1)
        return torch.exp(self.sharpness * (keys @ self.landmarks.T - 1)) @ self.shares


def by_image(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Trace:
    """Describe a graph whose inputs vary only in their first axis, which is that of the images."""
    return Trace(module, inputs, outputs, {name: {0: "images"} for name in inputs}, None)


def language_model_graphs(encoder: nn.Module, decoder: LanguageModel, visual: Visual) -> tuple[Sources, Settings]:
    """Describe ``start`` and the language model's own graphs, and give what the script must know of them."""
    prefix, layers = Prefix(encoder, decoder, visual.height, visual.width), decoder.network.layers
    graphs: Sources = {"start": by_image(prefix, {"features": visual.leading}, ["prefix"])}
    graphs.update(decoder.graphs or decoder.traces())
    return graphs, {
        "cache_shape": [len(layers), decoder.network.config.num_key_value_heads, layers[0].self_attn.head_dim],
        "vocabulary_size": len(decoder.vocabulary),
        "first_token": decoder._prompt_tokens()[1][-1],
        "end_markers": decoder._end_markers(),
    }


@torch.no_grad()
def decoder_graphs(model: CaptionModel, visual: Visual) -> tuple[Sources, Settings]:
    """Do the same for any other decoder. Running three steps on ``visual`` shows which axes of its state grow."""
    start, tokens = Start(model, visual.height, visual.width), torch.full((visual.images, _BEAMS), START)
    states = [start.state(visual.leading).repeat(_BEAMS)]
    for _ in range(3):
        states.append(model.decoder.step(states[-1], tokens.flatten())[1])
    first, _, example, later = states
    keeps_shared = all(map(torch.equal, tensors_in(first.shared), tensors_in(later.shared)))
    if not keeps_shared or _plain_values(first) != _plain_values(later):
        raise ExportError(
            f"this model cannot be exported: a step of its {type(model.decoder).__name__} changes more than the "
            "tensors in State.own. Keep all that changes there, in as many tensors at every step."
        )

    inputs, axes = {"tokens": tokens}, {"tokens": {0: "images", 1: "beams"}}
    for number, tensor in enumerate(tensors_in(example.shared)):
        inputs[f"shared_{number}"], axes[f"shared_{number}"] = _copy(tensor), {0: "images"}
    for number, (tensor, longer) in enumerate(zip(tensors_in(example.own), tensors_in(later.own), strict=True)):
        growing = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != longer.shape[axis]]
        inputs[f"own_{number}"] = _copy(tensor.unflatten(0, tokens.shape))
        axes[f"own_{number}"] = axes["tokens"] | {axis + 1: f"length_{number}_{axis}" for axis in growing}
    state_names = list(inputs)[1:]
    results = ["log_probs", *(f"next_{name}" for name in state_names if name.startswith("own"))]
    graphs: Sources = {
        "start": by_image(start, {"features": visual.leading}, state_names),
        "step": Trace(Step(model, example), inputs, results, axes, None),
    }
    return graphs, {"shared_arrays": len(tensors_in(example.shared))}


def tensors_in(nested: Any) -> list[Tensor]:
    return [item for item in walk(nested) if isinstance(item, Tensor)]


def _plain_values(state: State) -> list[Any]:
    """List a state's leaves, with the class ``Tensor`` for each tensor. A graph holds the others as constants."""
    leaves = (item for item in walk(state) if not isinstance(item, Mapping | list | tuple))
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _with_tensors(nested: T, tensors: Sequence[Tensor]) -> T:
    rest = iter(tensors)
    return map_tensors(lambda _: next(rest), nested)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def _varying_lengths() -> Iterator[None]:
    """Make ``len(tensor)`` mean ``tensor.shape[0]``. Python's own gives an int, which would fix the batch's size."""
    own = builtins.len
    with mock.patch("builtins.len", lambda x: x.shape[0] if isinstance(x, Tensor) else own(x)):
        yield


def _failure(error: ConfigError, module: nn.Module) -> str:
    """Give torch's reason, with the last line of the model's own code that it reached."""
    sources = {inspect.unwrap(type(part).forward).__code__.co_filename for part in module.modules()}
    files, place = {file for file in sources if not Path(file).is_relative_to(Path(torch.__file__).parent)}, ""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
        for frame in traceback.extract_tb(cause.__traceback__):
            if frame.filename in files:
                place = f"\nIt stopped in {frame.filename}, line {frame.lineno}: {frame.line}"
    return f"torch cannot export this model to ONNX: {str(error).partition('ONNX: ')[2]}{place}"
