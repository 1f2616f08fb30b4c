"""Running a frozen backbone once, into the feature store."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple

import torch

from modcap.console import log, track
from modcap.data.images import Picture, read_ahead
from modcap.data.records import Record
from modcap.data.rendering import Rendering
from modcap.data.store import FeatureStore
from modcap.devices import Compute
from modcap.files import cache_dir, digest, locked
from modcap.models.backbones.base import Backbone
from modcap.registry import plugin_sources
from modcap.structures import Visual

_VERSION = 1  # Raise it when the same backbone and images come to give other features.
_PIXELS_PER_BATCH = {"cpu": 8 * 224**2, "gpu": 64 * 224**2}


def stored_features(
    backbone: Backbone, records: Sequence[Record], compute: Compute, rendering: Rendering
) -> FeatureStore:
    """The store of these images' features, which is filled first unless an earlier run did so."""
    spec = backbone.portable_spec()
    images = [backbone.identify(record.image) for record in records]
    key = digest(
        [_VERSION, spec, plugin_sources(spec), _weights_digest(backbone), compute.precision, astuple(rendering), images]
    )
    folder = cache_dir() / "features" / f"{spec['type']}-{key}"
    with locked(folder):
        if not folder.exists():
            log(f"Extracting {spec['type']} features of {len(records)} images")
            FeatureStore.write(folder, _extract(backbone, records, compute, rendering))
    return FeatureStore(folder)


def _weights_digest(backbone: Backbone) -> str:
    hasher = hashlib.sha256()
    for name, value in backbone.state_dict().items():
        hasher.update(name.encode())
        hasher.update(value.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _extract(backbone: Backbone, records: Sequence[Record], compute: Compute, rendering: Rendering) -> Iterator[Visual]:
    size = max(1, _PIXELS_PER_BATCH["cpu" if compute.device.type == "cpu" else "gpu"] // backbone.image_size**2)
    backbone.to(compute.device).eval()
    batches = read_ahead(lambda record: backbone.read(Picture(record.image, rendering)), records, size)
    for pixels in track(batches, "Features", math.ceil(len(records) / size)):
        with torch.no_grad(), compute.autocast():
            visual = backbone(torch.stack(pixels).to(compute.device))
        yield visual
