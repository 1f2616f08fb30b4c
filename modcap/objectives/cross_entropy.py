"""Cross-entropy trains a captioner by teacher forcing."""

import torch.nn.functional as F
from torch import Tensor, nn

from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder
from modcap.models.decoders.packed import Packing
from modcap.registry import LOSSES
from modcap.structures import Batch, Visual
from modcap.text.vocabulary import PAD
from modcap.utils.distributed import batch_mean


@LOSSES.register_module()
class CrossEntropy(nn.Module):
    """The mean negative log-likelihood of the reference captions' tokens."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise ValueError("label_smoothing must be at least 0 and below 1.")
        self.label_smoothing = label_smoothing

    def forward(self, model: CaptionModel, batch: Batch) -> dict[str, Tensor]:
        return {"loss_xe": cross_entropy(model.decoder, model.encoder(batch.visual), batch, self.label_smoothing)}


def cross_entropy(decoder: Decoder, encoded: Visual, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """Give the mean loss of the batch's tokens, in which a repeated caption counts as often as it occurs."""
    inputs, targets = batch.tokens[:, :-1], batch.tokens[:, 1:]
    keep = targets != PAD
    logits = decoder.logits_at(encoded, inputs, keep)
    packing = Packing.of(keep, len(logits))
    losses = F.cross_entropy(logits, packing.pack(targets), reduction="none", label_smoothing=label_smoothing)
    return batch_mean(losses, packing.pack(batch.weights[:, None].expand_as(keep)))
