"""These named tuples carry tensors between the parts of a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from modcap.utils.nested import walk

T = TypeVar("T")


class Visual(NamedTuple):
    """What a model sees of a batch of images: a grid, regions, or both.

    Attributes:
        grid: ``(images, height * width, dim)``, row by row.
        height: Rows of the grid.
        width: Columns of the grid.
        regions: ``(images, regions, dim)``, padded to one length.
        mask: ``(images, regions)``, ``True`` for a real region and ``False`` for padding.
        boxes: ``(images, regions, 4)`` as left, top, right, bottom, in fractions of the image.
        labels: ``(images, regions)``, the detector's class numbers.
        scores: ``(images, regions)``, the detector's confidence.
        embedding: ``(images, dim)``, SigLIP's embedding of each whole image, for a search that reranks by it.
        earlier_layers: From an encoder that keeps them, the results of its layers before the last, lowest first.
            Each is ``(images, grid positions + regions, dim)``.
        summary: ``(images, dim)`` on the CPU, the backbone's mean features, for a search that uses a regression.
    """

    grid: Tensor | None = None
    height: int = 0
    width: int = 0
    regions: Tensor | None = None
    mask: Tensor | None = None
    boxes: Tensor | None = None
    labels: Tensor | None = None
    scores: Tensor | None = None
    embedding: Tensor | None = None
    earlier_layers: tuple[Tensor, ...] = ()
    summary: Tensor | None = None

    @property
    def images(self) -> int:
        return len(self.leading)

    @property
    def device(self) -> torch.device:
        return self.leading.device

    @property
    def leading(self) -> Tensor:
        """The grid, or the regions where there is none."""
        features = self.regions if self.grid is None else self.grid
        assert features is not None
        return features

    def merge(self, other: "Visual") -> "Visual":
        """Copy this, with the grid, the regions and the embedding of ``other`` wherever it has them."""
        grid = self if other.grid is None else other
        regions = self if other.regions is None else other
        embedding = self.embedding if other.embedding is None else other.embedding
        return regions._replace(grid=grid.grid, height=grid.height, width=grid.width, embedding=embedding)


class Batch(NamedTuple):
    """Images, each with all its captions. Rows are image-major, and every image has as many.

    Attributes:
        indices: ``(images,)``, each image's place in its split.
        visual: The features of the frozen backbones.
        pixels: The input of a backbone that is being trained.
        tokens: ``(rows, length)``, from the start token to the end token, then padding.
        weights: ``(rows,)``, how often the image has that caption; 0 in a row of padding.
    """

    indices: Tensor
    visual: Visual
    pixels: Tensor | None
    tokens: Tensor
    weights: Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """Apply ``function`` to every tensor in nested tuples, lists and dicts.

    Any other object that holds tensors, such as a ``transformers`` cache, is refused: it would be left as it was.
    """
    result: Any = value
    if isinstance(value, Tensor):
        result = function(value)
    elif isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        result = getattr(value, "_make", type(value))(items)
    elif isinstance(value, dict):
        result = {key: map_tensors(function, item) for key, item in value.items()}
    elif hasattr(value, "reorder_cache") or any(map(_has_tensor, getattr(value, "__dict__", {}).values())):
        raise TypeError(f"the tensors in a {type(value).__name__} cannot be reordered. Keep them in tuples or lists.")
    return result


def _has_tensor(value: Any) -> bool:
    return any(isinstance(item, Tensor) for item in walk(value))
