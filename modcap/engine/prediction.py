"""These functions run a model over a split, from stored features."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from modcap.data.batches import Batches
from modcap.data.features import in_fp32, stored_features
from modcap.data.images.picture import read_ahead
from modcap.data.records import Record
from modcap.inference.backends.model import ModelBackend
from modcap.inference.types import Caption
from modcap.models.caption import CaptionModel
from modcap.models.siglip import image_text
from modcap.registry import SEARCHES
from modcap.search.base import needs_embedding
from modcap.structures import Batch, map_tensors
from modcap.utils.console import track_batches
from modcap.utils.devices import Compute
from modcap.utils.distributed import gather_shards, shard

T = TypeVar("T")


def model_batches(
    backend: ModelBackend, records: Sequence[Record], compute: Compute, to_caption: bool = False
) -> Batches:
    """Give batches with stored features for the model's frozen backbones, and pixels for one that it trains.

    ``to_caption`` adds the images' embeddings, if the search needs them.
    """
    model, rendering = backend.model, backend.rendering
    stores = [stored_features(backbone, records, compute, rendering) for backbone in model.frozen_backbones()]
    if to_caption and needs_embedding(SEARCHES.find(backend.search, "search")):
        siglip = image_text(compute=Compute(compute.device))
        stores.append(siglip.image_store([record.image for record in records], rendering))
    return Batches(records, stores, model.backbone.read if model.backbone and model.train_backbone else None, rendering)


def with_live_features(model: CaptionModel, batch: Batch) -> Batch:
    """Add to ``batch`` the features of a backbone that is being trained, in fp32 as stored features are."""
    if model.backbone is None or batch.pixels is None:
        return batch
    return batch._replace(visual=batch.visual.merge(in_fp32(model.backbone(batch.pixels))))


def caption_batch(backend: ModelBackend, batch: Batch, attention: bool = False) -> list[Caption]:
    visual = with_live_features(backend.model, batch).visual
    search = backend.build_search(backend.search)
    return backend.decode(backend.model.decoder, search, visual, attention)


@torch.no_grad()
def predict_all(predict: Callable[[Batch], list[T]], batches: Batches, compute: Compute, batch_size: int) -> list[T]:
    """Give one result per image, in order. The processes share the work, and each gets all the results."""
    results = []
    shares = shard([indices.tolist() for indices in torch.arange(len(batches)).split(batch_size)])
    for _, read in zip(track_batches(shares, "Predicting images"), _read(batches, shares, compute), strict=True):
        batch = map_tensors(compute.put, read)
        with compute.autocast():
            results.append(predict(batch))
    return [result for batch in gather_shards(results) for result in batch]


def _read(batches: Batches, shares: Sequence[list[int]], compute: Compute) -> Iterator[Batch]:
    """Give the batches with these indices. While a GPU works on one, a thread reads the next."""
    if compute.device.type == "cpu":
        return map(batches.__getitems__, shares)
    return (batch for (batch,) in read_ahead(batches.__getitems__, shares, 1))
