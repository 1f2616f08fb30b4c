"""The one shape of every captioner: backbones, an encoder and a decoder."""

from typing import ClassVar

from torch import Tensor, nn

from modcap.models.backbones.base import Backbone
from modcap.models.decoders.base import Decoder
from modcap.registry import CAPTIONER_PARTS, MODELS
from modcap.structures import Visual


@MODELS.register_module()
class CaptionModel(nn.Module):
    """Backbones see the image, the encoder refines their features, and the decoder reads them.

    Its config also has ``dim``, the width of the encoder and the decoder.

    Args:
        backbone: Gives the grid.
        regions: Gives the regions. It is always frozen.
        train_backbone: Train ``backbone`` with the rest, where by default its features are stored once.
    """

    part_arguments: ClassVar = CAPTIONER_PARTS
    shared_arguments: ClassVar[tuple[str, ...]] = ("dim",)

    def __init__(
        self,
        encoder: nn.Module,
        decoder: Decoder,
        backbone: Backbone | None = None,
        regions: Backbone | None = None,
        train_backbone: bool = False,
    ) -> None:
        super().__init__()
        if backbone is None and (regions is None or train_backbone):
            raise ValueError("the model needs a backbone, or regions with train_backbone=False.")
        self.backbone, self.regions, self.encoder, self.decoder = backbone, regions, encoder, decoder
        self.train_backbone = train_backbone
        for frozen in self.frozen_backbones():
            frozen.requires_grad_(False).eval()

    def named_backbones(self) -> dict[str, Backbone]:
        parts = {"backbone": self.backbone, "regions": self.regions}
        return {name: part for name, part in parts.items() if part is not None}

    def backbones(self) -> list[Backbone]:
        return list(self.named_backbones().values())

    def frozen_backbones(self) -> list[Backbone]:
        return [part for part in self.backbones() if not (self.train_backbone and part is self.backbone)]

    def train(self, mode: bool = True) -> "CaptionModel":
        super().train(mode)
        for frozen in self.frozen_backbones():
            frozen.eval()
        return self

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        """Give logits ``(rows, length, vocabulary)`` for the backbones' features and ``tokens``, ``(rows, length)``."""
        return self.decoder(self.encoder(visual), tokens)
