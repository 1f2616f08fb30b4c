"""Any timm model as a grid backbone."""

import math
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from modcap.downloads.resources import HubFile, Resource, local_file
from modcap.errors import ConfigError, DataError, suggest
from modcap.models.backbones.base import Backbone, normalize
from modcap.models.cpu import packed_in_use, with_folded_norms
from modcap.registry import BACKBONES
from modcap.structures import Visual

_PIXELS_IN_CACHE = 32 * 128**2  # The feature maps of a batch of this size stay in a CPU's cache.


@BACKBONES.register_module()
class Timm(Backbone):
    """The last feature map of a timm model, convolutional or Transformer.

    Args:
        name: An architecture, with or without its weights' tag: ``resnet18.a1_in1k``.
        weights: ``"pretrained"`` for the weights of that name, a file, or ``None`` for random ones.
        image_size: Side of the input.
        options: More arguments for the architecture, such as ``output_stride``.
        frozen_stages: This many of the lowest stages, of which the stem is the first, never learn.
        revision: A branch, a tag or a commit of the weights on the Hub; by default the main branch.
    """

    loading_arguments = ("weights", "revision")

    def __init__(
        self,
        name: str,
        weights: str | None = "pretrained",
        image_size: int = 224,
        options: dict[str, Any] | None = None,
        frozen_stages: int = 0,
        revision: str | None = None,
    ) -> None:
        import timm  # It takes seconds, which other backbones should not pay.

        super().__init__()
        self.name, self.weights, self.image_size = name.removeprefix("timm/"), weights, image_size
        self._revision = revision
        if not timm.is_model(self.name):
            raise ValueError(f'timm has no model "{name}". {suggest(name.partition(".")[0], timm.list_models())}')
        try:
            published: Any = timm.get_pretrained_cfg(self.name)
        except RuntimeError as error:
            tags = timm.list_pretrained(self.name.partition(".")[0] + ".*")
            raise ValueError(f'timm has no weights "{name}". {suggest(name, tags)}') from error
        self.published = published
        sized = {"img_size": image_size} if published.fixed_input_size else {}
        self.options: dict[str, Any] = sized | (options or {})
        self.network = self._create(pretrained=False).to(memory_format=torch.channels_last)
        self.dim, self._is_resnet = self.network.num_features, type(self.network) is timm.models.ResNet
        self._frozen: list[str] = []
        if frozen_stages:
            stages = timm.models.group_parameters(self.network, self.network.group_matcher(coarse=True))
            if not 0 < frozen_stages <= len(stages):
                raise ValueError(f"{self.name} has {len(stages)} stages, so {frozen_stages} cannot be frozen.")
            self._frozen = [name for stage in sorted(stages)[:frozen_stages] for name in stages[stage]]
        for name in self._frozen:
            self.network.get_parameter(name).requires_grad_(False)

    def train(self, mode: bool = True) -> "Timm":
        super().train(mode)
        for name in self._frozen:  # Their batch norms keep their statistics too.
            self.network.get_submodule(name.rpartition(".")[0]).training = False
        return self

    def _create(self, **loading: Any) -> Any:
        import timm

        try:
            return timm.create_model(self.name, num_classes=0, **loading, **self.options)
        except TypeError as error:
            raise ValueError(f"options do not suit {self.name}: {error}.") from error

    def downloads(self) -> list[Resource]:
        if self.weights != "pretrained":
            return [local_file(self.weights)] if self.weights else []
        if not self.published.hf_hub_id:
            raise ConfigError(f"{self.name} has no published weights. Set `weights` to a file, or to None.")
        return [HubFile(self.published.hf_hub_id, revision=self._revision)]

    def load_pretrained(self) -> None:
        for resource in self.downloads():
            file = resource.fetch()
            try:
                # timm adapts the file to the architecture: old key names, another input size.
                loaded = self._create(pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False})
            except (RuntimeError, UnpicklingError, SafetensorError, EOFError, KeyError) as error:
                raise DataError(f"{file} does not hold plain weights for {self.name}.") from error
            self.network.load_state_dict(loaded.state_dict())

    def forward(self, pixels: Tensor) -> Visual:
        """``pixels`` are bytes ``(batch, 3, height, width)``."""
        features = self._features(normalize(pixels, self.published.mean, self.published.std))
        if (grid := self._as_grid(features)) is None or grid.shape[-1] != self.dim:
            raise ConfigError(
                f"{self.name} gives no grid of {self.dim} features, so it cannot be a backbone. "
                "Choose one that does, such as a ResNet, ConvNeXt, ViT or Swin."
            )
        return Visual(grid.flatten(1, 2), *grid.shape[1:3])

    def _features(self, pixels: Tensor) -> Any:
        """Run the network. A frozen ResNet on a CPU has its norms folded in fp32, where that changes no feature."""
        packed, learns = packed_in_use(), self.network.training or torch.is_grad_enabled()
        is_fp32_on_cpu = pixels.is_cpu and not torch.is_autocast_enabled("cpu")
        if not packed or learns or not is_fp32_on_cpu or not self._is_resnet:
            return self.network.forward_features(pixels)
        folded: Any = packed.rebuilt(self.network, with_folded_norms)
        at_once = max(1, _PIXELS_IN_CACHE // pixels.shape[2:].numel())
        return torch.cat([folded.forward_features(batch) for batch in pixels.split(at_once)])

    def _as_grid(self, features: Any) -> Tensor | None:
        """Reshape a feature map, or the tokens of a square of patches, to ``(batch, height, width, channels)``."""
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            return None
        if features.ndim == 4:
            return features if getattr(self.network, "output_fmt", "NCHW") == "NHWC" else features.permute(0, 2, 3, 1)
        patches = features[:, getattr(self.network, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        # Some architectures lead with a class token that they do not declare.
        if side == 0 or patches.shape[1] > side**2 + 1:
            return None
        return patches[:, -(side**2) :].unflatten(1, (side, side))
