"""A Hugging Face vision Transformer as a grid backbone."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modcap.downloads.resources import Resource, fetch_all, model_files
from modcap.errors import require
from modcap.models.backbones.base import Backbone, normalize, trace_image
from modcap.models.cpu import use_fast_linear_layers
from modcap.models.onnx.exporter import Trace
from modcap.models.pretrained import from_pretrained
from modcap.models.vlm.image_processor import ImageProcessor
from modcap.registry import BACKBONES
from modcap.structures import Visual
from modcap.utils.files import read_json

_FAMILIES = ("dinov2", "vit", "siglip_vision_model")
# Only these reach transformers, as some other keys of its configs make it fetch code.
_SHAPE = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "intermediate_size", "hidden_act"),
    *("image_size", "patch_size", "layer_norm_eps", "qkv_bias", "use_swiglu_ffn", "use_mask_token"),
)


@BACKBONES.register_module()
class HuggingFace(Backbone):
    """A DINOv2, ViT or SigLIP model's patches, each joined to the class token. It needs the ``hf`` extra.

    SigLIP has no class token, and its pooled embedding stands in for one. The whole image is resized to the square,
    even where the model's own processor crops it, because a caption may be about its edges.

    Args:
        weights: A model on the Hugging Face Hub, a folder that holds one, or ``None`` for random weights.
        image_size: Side of the input.
        grid: The patches are averaged to a square of this side; ``None`` keeps them all.
        architecture: The model's ``model_type``, sizes, ``image_mean`` and ``image_std``. By default, from ``weights``.
        revision: A branch, a tag or a commit of the weights on the Hub; by default the main branch.
    """

    loading_arguments = ("weights", "revision")

    def __init__(
        self,
        weights: str | None = "facebook/dinov2-small",
        image_size: int = 224,
        grid: int | None = None,
        architecture: dict[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        require("hf", "the HuggingFace backbone")
        super().__init__()
        self.weights, self.image_size, self.grid, self.revision = weights, image_size, grid, revision
        given = architecture or self._published()
        if given.get("model_type") == "siglip":  # The whole model also has a text tower.
            given = given | given.get("vision_config", {}) | {"model_type": "siglip_vision_model"}
        if (family := given.get("model_type")) not in _FAMILIES:
            raise ValueError(f"expected a model of type siglip, dinov2 or vit, not {family}. Timm has many others.")
        shape = {key: given[key] for key in _SHAPE if key in given}
        self.colours = ImageProcessor(given).colours()
        self.architecture = {"model_type": family, **shape, **self.colours}
        self.extras = {"add_pooling_layer": False} if family == "vit" else {}
        self.network = self._network(family, shape)
        self.side = image_size // self.network.config.patch_size
        if not 1 <= (self.side if grid is None else grid) <= self.side:
            raise ValueError(
                f"an image of {image_size} pixels has {self.side} patches a side, so grid cannot be {grid}."
            )
        self.dim = 2 * self.network.config.hidden_size

    def _network(self, family: str, shape: dict[str, Any]) -> Any:
        """Build the network. Weights that are to be loaded are left unset, as drawing random ones takes seconds."""
        from transformers import AutoConfig, AutoModel
        from transformers.initialization import no_init_weights

        with no_init_weights() if self.weights else nullcontext():
            network = AutoModel.from_config(AutoConfig.for_model(family, **shape), **self.extras)
        use_fast_linear_layers(network)
        return network

    def _published(self) -> dict[str, Any]:
        fetch_all(files := model_files(self.weights, self.revision, "config.json"))
        config = read_json(files[0].fetch()) if files else {}
        if config.get("quantization_config"):
            raise ValueError(f"{self.weights} is quantised, which is not supported. Name the model it was made from.")
        return config | ImageProcessor.read(self.weights, self.revision).colours()

    def downloads(self) -> list[Resource]:
        return model_files(self.weights, self.revision, "config.json", "model.safetensors")

    def load_pretrained(self) -> None:
        if files := [file.fetch() for file in self.downloads()]:
            folder, config = files[0].parent, self.network.config
            published = from_pretrained(type(self.network), folder, str(self.weights), config=config, **self.extras)
            self.network.load_state_dict(published.state_dict())

    def portable_spec(self) -> dict[str, Any]:
        return super().portable_spec() | {"architecture": self.architecture}

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        tokens = self.tokens(pixels)
        side = self.grid or self.side
        patches = F.adaptive_avg_pool2d(tokens[:, 1:].mT.unflatten(2, (self.side, self.side)), side).flatten(2).mT
        return Visual(torch.cat([patches, tokens[:, :1].expand_as(patches)], dim=2), side, side)

    def tokens(self, pixels: Tensor) -> Tensor:
        """Give the class token and then the patches, ``(batch, 1 + patches, width)``."""
        return self.graphs["network"].each(pixels) if self.graphs else self._tokens(pixels)

    def _tokens(self, pixels: Tensor) -> Tensor:
        output = self.network(normalize(pixels, *self.colours.values()), interpolate_pos_encoding=True)
        if self.architecture["model_type"] == "siglip_vision_model":
            return torch.cat([output.pooler_output[:, None], output.last_hidden_state], dim=1)
        return output.last_hidden_state

    def traces(self) -> dict[str, Trace]:
        return {"network": trace_image(self._tokens, self.network, self.image_size, self.architecture)}
