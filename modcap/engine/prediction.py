"""Captioning a split from stored features."""

from collections.abc import Sequence

import torch

from modcap.console import track
from modcap.data.batches import Batches
from modcap.data.records import Record
from modcap.devices import Compute
from modcap.engine.features import stored_features
from modcap.inference.captioner import Captioner
from modcap.models.caption import CaptionModel
from modcap.structures import Batch, map_tensors


def model_batches(model: CaptionModel, records: Sequence[Record], compute: Compute) -> Batches:
    """Stored features for the model's frozen backbones, and pixels for one that it trains."""
    stores = [stored_features(backbone, records, compute) for backbone in model.frozen_backbones()]
    return Batches(records, stores, model.backbone.read if model.backbone and model.train_backbone else None)


def with_live_features(model: CaptionModel, batch: Batch) -> Batch:
    if model.backbone is None or batch.pixels is None:
        return batch
    return batch._replace(visual=batch.visual.merge(model.backbone(batch.pixels)))


@torch.no_grad()
def caption_batch(captioner: Captioner, batch: Batch) -> list[str]:
    return [caption.text for caption in captioner._describe(with_live_features(captioner.model, batch).visual)]


def caption_records(captioner: Captioner, records: Sequence[Record], compute: Compute, batch_size: int) -> list[str]:
    batches = model_batches(captioner.model, records, compute)
    captions = []
    for indices in track(torch.arange(len(records)).split(batch_size), "Captioning"):
        batch = map_tensors(lambda x: x.to(compute.device), batches.__getitems__(indices.tolist()))
        captions += caption_batch(captioner, batch)
    return captions
