"""The image side of a vision-language model as a grid backbone."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from modcap.data.images.picture import Picture
from modcap.downloads.resources import Resource
from modcap.models.backbones.base import Backbone, channels_first, normalize, trace_image
from modcap.models.cpu import use_fast_linear_layers
from modcap.models.onnx.exporter import Trace
from modcap.models.onnx.runtime import Graph
from modcap.models.vlm.hub_model import HubModel
from modcap.models.vlm.image_processor import ImageProcessor, Resizing
from modcap.registry import BACKBONES
from modcap.structures import Visual
from modcap.utils.arguments import construct


@BACKBONES.register_module()
class VisionTower(Backbone):
    """A vision-language model's tower and connector, which give the tokens that its language model reads.

    The image is one square of the size that the model was trained on. It needs the ``hf`` extra.

    Args:
        weights: A model on the Hugging Face Hub, a folder that holds one, or ``None`` for random weights.
        revision: A branch, a tag or a commit of the weights on the Hub; by default the main branch.
        architecture: The model's ``config.json``, with ``image_mean`` and ``image_std``. By default, from ``weights``.
        merged_share: Only for model folders that were trained with token merging. Take ``int8_image_size`` instead.
        resizing: How the image becomes a square: Pillow's ``resample``, a ``shortest_edge`` to scale to before the
            centre is cropped, and a ``padding`` colour. By default, as the processor of ``weights`` does it.
        int8_image_size: In int8, SmolVLM's square has at most this side, which is faster and shows less detail. The
            language model gets as many tokens as ever.
    """

    loading_arguments = ("weights", "revision")
    runs_under_autocast = True

    def __init__(
        self,
        weights: str | None = "HuggingFaceTB/SmolVLM-256M-Instruct",
        revision: str | None = None,
        architecture: dict[str, Any] | None = None,
        merged_share: float = 0.0,
        resizing: dict[str, Any] | None = None,
        int8_image_size: int | None = None,
    ) -> None:
        super().__init__()
        self.hub_model = HubModel(weights, revision, architecture)
        if self.hub_model.family is None:
            raise ValueError(f"{weights} reads text alone, and has no vision tower. Choose another backbone.")
        self.family, config = self.hub_model.family, self.hub_model.config
        self.image_size, self.dim = config.vision_config.image_size, config.text_config.hidden_size
        if architecture:
            processor, self.resizing = ImageProcessor(architecture), Resizing(self.family.resampling)
        else:
            processor = ImageProcessor.read(weights, revision)
            self.resizing = self.family.resizing(processor, self.image_size)
        if resizing is not None:
            self.resizing = construct(Resizing, resizing, "resizing")
        self.colours = processor.colours()
        self.network = nn.ModuleDict(self.family.vision_modules(self.hub_model.build()))
        use_fast_linear_layers(self.network)
        if int8_image_size is not None and int8_image_size < 1:
            raise ValueError(f"expected int8_image_size >= 1 or None, not {int8_image_size}.")
        self.int8_image_size = self.family.smaller_side(config, int8_image_size) if int8_image_size else self.image_size
        self.merged_share = merged_share
        if merged_share:
            self.family.merge_tokens(self.network, merged_share)

    def downloads(self) -> list[Resource]:
        return self.hub_model.downloads()

    def load_pretrained(self) -> None:
        if self.hub_model.weights:
            self.network.load_state_dict(nn.ModuleDict(self.family.vision_modules(self.hub_model.load())).state_dict())

    def portable_spec(self) -> dict[str, Any]:
        spec = super().portable_spec() | {"architecture": self.hub_model.architecture | self.colours}
        if self.resizing != Resizing(self.family.resampling):  # A folder that names none is squashed.
            spec["resizing"] = asdict(self.resizing)
        return spec

    def traces(self) -> dict[str, Trace]:
        settings = [self.hub_model.architecture, self.colours, self.merged_share]
        return {"tower": trace_image(self._tokens, self.network, self.int8_image_size, settings)}

    def use_graphs(self, graphs: Mapping[str, Graph]) -> None:
        super().use_graphs(graphs)
        self.image_size = self.int8_image_size

    def read(self, picture: Picture) -> Tensor:
        return channels_first(self.resizing.apply(picture.rgb, self.image_size))

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        if self.graphs:
            tokens = self.graphs["tower"].each(pixels)
        elif pixels.is_cpu:  # One image's activations stay in a CPU's cache, and are enough to keep it busy.
            tokens = torch.cat([self._tokens(image) for image in pixels.split(1)])
        else:
            tokens = self._tokens(pixels)
        side = math.isqrt(tokens.shape[1])
        return Visual(tokens, side, side)

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self.family.image_tokens(self.network, self.hub_model.config, normalize(pixels, *self.colours.values()))
