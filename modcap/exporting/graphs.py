"""The graphs of an ONNX export, as torch modules that take and give plain tensors.

``backbone`` gives an image's features. ``start`` turns them into the decoder's state, and ``step`` reads one token for
each beam. The closed-form model has ``choose`` in place of these two.
"""

import builtins
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.data.features import as_stored
from modcap.errors import ConfigError, ExportError
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import State
from modcap.models.onnx.exporter import Axes, save_graph, to_onnx
from modcap.models.regression import CandidateTable
from modcap.structures import Visual, map_tensors
from modcap.text.vocabulary import START
from modcap.utils.nested import walk

T = TypeVar("T")

_BEAMS = 3  # In the example that is traced.


class Graph(NamedTuple):
    """A module, with all that the exporter needs to know of it."""

    module: nn.Module
    inputs: Mapping[str, Tensor]
    outputs: Sequence[str]
    axes: Axes

    def save(self, file: Path) -> None:
        try:
            with _varying_lengths():
                graph = to_onnx(self.module, self.inputs, self.outputs, self.axes)
        except ConfigError as error:
            raise ExportError(_failure(error, self.module)) from error
        save_graph(graph, file)


class Features(nn.Module):
    """The backbone's grid, which is rounded as stored features are if the model was trained on those."""

    def __init__(self, model: CaptionModel) -> None:
        super().__init__()
        self.backbone: Any = model.backbone
        self.is_frozen = not model.train_backbone

    def see(self, pixels: Tensor) -> Visual:
        visual = self.backbone(pixels)
        return as_stored(visual) if self.is_frozen else visual

    def forward(self, pixels: Tensor) -> Tensor | None:
        """``pixels`` are bytes ``(images, 3, side, side)``, and the result is ``(images, positions, dim)``."""
        return self.see(pixels).grid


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


def by_image(module: nn.Module, name: str, example: Tensor, outputs: Sequence[str]) -> Graph:
    """Describe a graph with one input, whose first axis is that of the images."""
    return Graph(module, {name: example}, outputs, {name: {0: "images"}})


@torch.no_grad()
def decoder_graphs(model: CaptionModel, visual: Visual) -> dict[str, Graph]:
    """Describe ``start`` and ``step``. Running three steps on ``visual`` shows which axes of the state grow."""
    start, tokens = Start(model, visual.height, visual.width), torch.full((visual.images, _BEAMS), START)
    states = [start.state(visual.leading).repeat(_BEAMS)]
    for _ in range(3):
        states.append(model.decoder.step(states[-1], tokens.flatten())[1])
    *_, example, later = states

    inputs, axes = {"tokens": tokens}, {"tokens": {0: "images", 1: "beams"}}
    for number, tensor in enumerate(tensors_in(example.shared)):
        inputs[f"shared_{number}"], axes[f"shared_{number}"] = _copy(tensor), {0: "images"}
    for number, (tensor, longer) in enumerate(zip(tensors_in(example.own), tensors_in(later.own), strict=True)):
        growing = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != longer.shape[axis]]
        inputs[f"own_{number}"] = _copy(tensor.unflatten(0, tokens.shape))
        axes[f"own_{number}"] = axes["tokens"] | {axis + 1: f"length_{number}_{axis}" for axis in growing}
    state_names = list(inputs)[1:]
    results = ["log_probs", *(f"next_{name}" for name in state_names if name.startswith("own"))]
    return {
        "start": by_image(start, "features", visual.leading, state_names),
        "step": Graph(Step(model, example), inputs, results, axes),
    }


def tensors_in(nested: Any) -> list[Tensor]:
    return [item for item in walk(nested) if isinstance(item, Tensor)]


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
    cause: BaseException | None = error
    while cause := cause.__cause__:
        for frame in traceback.extract_tb(cause.__traceback__):
            if frame.filename in files:
                place = f"\nIt stopped in {frame.filename}, line {frame.lineno}: {frame.line}"
    return f"torch cannot export this model to ONNX: {str(error).partition('ONNX: ')[2]}{place}"
