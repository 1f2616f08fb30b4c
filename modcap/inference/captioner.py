"""The Python interface to a trained model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from modcap.data.images import ImageSource, Picture, read_ahead
from modcap.data.store import as_stored
from modcap.devices import pick_device
from modcap.errors import ConfigError, DataError, ModelFolderError
from modcap.models.caption import CaptionModel
from modcap.models.folder import ModelFolder
from modcap.plugins import import_plugin
from modcap.registry import SEARCHES
from modcap.search.base import Search
from modcap.structures import Visual
from modcap.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Caption:
    """What a model says of one image.

    Attributes:
        text: The caption, in lower case and without punctuation.
        confidence: The geometric mean of its tokens' probabilities, from 0 to 1.
    """

    text: str
    confidence: float


class Captioner:
    """A trained model that captions images. Get one from ``Captioner.load``."""

    def __init__(self, model: CaptionModel, vocabulary: Vocabulary, search: Search) -> None:
        self.model, self.vocabulary, self.search = model, vocabulary, search

    @classmethod
    def load(cls, folder: str | Path, *, device: str | None = None, plugins: Sequence[str | Path] = ()) -> "Captioner":
        """Open a model folder. This needs no data and no network.

        Args:
            folder: A run's ``model/``, or the run's folder.
            device: By default a CUDA GPU if there is one, and else the CPU.
            plugins: The one-file plugins that the model was trained with.
        """
        for plugin in plugins:
            import_plugin(plugin)
        stored = ModelFolder(folder)
        if "search" not in stored.config:
            raise ModelFolderError(f"{stored.path} holds a {stored.config['model'].get('type')}, not a captioner.")
        model = stored.model().to(pick_device(device))
        return cls(model, stored.vocabulary(), SEARCHES.build(stored.config["search"], "search"))

    def caption(self, images: ImageSource | Iterable[ImageSource], *, batch_size: int = 16) -> list[Caption]:
        """One caption per image.

        Args:
            images: Paths, PIL images or ``(height, width, 3)`` arrays, of bytes or of floats from 0 to 1.
            batch_size: How many are captioned together.

        Raises:
            ModcapError: An image cannot be read.
        """
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        sources: list[Any] = [images] if single else list(images)  # type: ignore[arg-type]
        captions = []
        for result in self._stream(sources, batch_size):
            if isinstance(result, DataError):
                raise result
            captions.append(result)
        return captions

    def _stream(self, images: Sequence[ImageSource], batch_size: int) -> Iterator[Caption | DataError]:
        """Each image's caption, or the reason that it has none."""
        if batch_size < 1:
            raise ConfigError("the batch size must be at least 1.")
        for batch in read_ahead(self._read, images, batch_size):
            readable = [inputs for inputs in batch if not isinstance(inputs, DataError)]
            captions = iter(self._describe(self._see(readable)) if readable else [])
            yield from (inputs if isinstance(inputs, DataError) else next(captions) for inputs in batch)

    def _read(self, image: ImageSource) -> list[Tensor] | DataError:
        picture = Picture(image)
        try:
            return [backbone.read(picture) for backbone in self.model.backbones()]
        except DataError as error:
            return error

    @torch.no_grad()
    def _see(self, inputs: list[list[Tensor]]) -> Visual:
        visual, device = Visual(), next(self.model.parameters()).device
        for backbone, pixels in zip(self.model.backbones(), zip(*inputs, strict=True), strict=True):
            seen = backbone(torch.stack(pixels).to(device))
            visual = visual.merge(as_stored(seen) if backbone in self.model.frozen_backbones() else seen)
        return visual

    @torch.no_grad()
    def _describe(self, visual: Visual) -> list[Caption]:
        found = self.search(self.model.decoder, self.model.encoder(visual))
        texts = map(self.vocabulary.decode, found.tokens[:, 0].tolist())
        return [
            Caption(text, math.exp(log_prob / (len(text.split()) + 1)))
            for text, log_prob in zip(texts, found.log_probs[:, 0].tolist(), strict=True)
        ]
