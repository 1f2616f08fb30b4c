"""PCSFTr's first stage tunes its backbone with this scene classifier."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from modcap.models.backbones.base import Backbone
from modcap.registry import BACKBONES, MODELS, Inner


@MODELS.register_module()
class SceneClassifier(nn.Module):
    """A linear classifier on the mean of a backbone's grid, to tune that backbone on scenes."""

    part_arguments: ClassVar = {"backbone": Inner(BACKBONES)}

    def __init__(self, backbone: Backbone, classes: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.classes = backbone, list(classes)
        self.head = nn.Linear(backbone.dim, len(classes))

    def forward(self, pixels: Tensor) -> Tensor:
        """Give logits ``(batch, classes)``."""
        return self.head(self.backbone(pixels).grid.mean(dim=1))
