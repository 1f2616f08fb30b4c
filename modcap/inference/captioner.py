"""The Python interface to a trained model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from modcap.inference.results import Caption, describe
from modcap.models.caption import CaptionModel
from modcap.models.folder import ModelFolder
from modcap.plugins import import_plugin
from modcap.registry import SEARCHES
from modcap.search.base import Search
from modcap.search.options import with_options
from modcap.structures import Visual
from modcap.text.vocabulary import Vocabulary


class Captioner:
    """A trained model that captions images. Get one from ``Captioner.load``."""

    def __init__(self, model: CaptionModel, vocabulary: Vocabulary, search: Mapping[str, Any]) -> None:
        self.model, self.vocabulary, self._search = model, vocabulary, search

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
        return cls(model, stored.vocabulary(), stored.config["search"])

    def caption(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        batch_size: int = 16,
        attention: bool = False,
        seed: int | None = None,
        **decoding: Any,
    ) -> list[Caption]:
        """One caption per image.

        Args:
            images: Paths, PIL images or ``(height, width, 3)`` arrays, of bytes or of floats from 0 to 1.
            batch_size: How many are captioned together.
            attention: Also give where the model looked for each word.
            seed: Makes sampling repeatable, for the same images and batch size.
            **decoding: Changes to the model's own search: ``beam_size``, ``length_penalty``, ``no_repeat_ngram``,
                ``min_length``, ``max_length``, ``n_best``; ``top_k``, ``top_p`` or ``temperature``, which switch
                to sampling; or ``search``, the name of any registered search.

        Raises:
            ModcapError: An image cannot be read, or an option is wrong.
        """
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        sources: list[Any] = [images] if single else list(images)  # type: ignore[arg-type]
        captions = []
        for result in self._stream(sources, batch_size, attention, seed, decoding):
            if isinstance(result, DataError):
                raise result
            captions.append(result)
        return captions

    def _stream(
        self,
        images: Sequence[ImageSource],
        batch_size: int,
        attention: bool,
        seed: int | None,
        decoding: Mapping[str, Any],
    ) -> Iterator[Caption | DataError]:
        """Each image's caption, or the reason that it has none."""
        if batch_size < 1:
            raise ConfigError("the batch size must be at least 1.")
        search = self._searcher(decoding)
        with torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            for batch in read_ahead(self._read, images, batch_size):
                readable = [inputs for inputs in batch if not isinstance(inputs, DataError)]
                captions = iter(
                    describe(self.model, self.vocabulary, search, self._see(readable), attention) if readable else []
                )
                yield from (inputs if isinstance(inputs, DataError) else next(captions) for inputs in batch)

    def _searcher(self, decoding: Mapping[str, Any]) -> Search:
        return SEARCHES.build(with_options(self._search, decoding), "search")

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
