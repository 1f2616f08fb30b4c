"""The one shape of every captioner: backbones, an encoder and a decoder."""

from torch import Tensor, nn

from modcap.models.backbones.base import Backbone
from modcap.models.decoders.base import Decoder
from modcap.registry import MODELS
from modcap.structures import Visual


@MODELS.register_module()
class CaptionModel(nn.Module):
    """Backbones see the image, the encoder refines their features, and the decoder reads them.

    Args:
        backbone: Gives the grid.
        regions: Gives the regions. It is always frozen.
        train_backbone: Train ``backbone`` with the rest, where by default its features are stored once.
    """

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

    def backbones(self) -> list[Backbone]:
        return [part for part in (self.backbone, self.regions) if part is not None]

    def frozen_backbones(self) -> list[Backbone]:
        return [part for part in self.backbones() if not (self.train_backbone and part is self.backbone)]

    def train(self, mode: bool = True) -> "CaptionModel":
        super().train(mode)
        for frozen in self.frozen_backbones():
            frozen.eval()
        return self

    def forward(self, visual: Visual, tokens: Tensor) -> Tensor:
        """Logits ``(rows, length, vocabulary)`` from the backbones' features and ``tokens``, ``(rows, length)``."""
        return self.decoder(self.encoder(visual), tokens)
