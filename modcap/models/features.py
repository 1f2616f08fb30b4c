"""Running a frozen backbone once, into the feature store."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

import torch

from modcap.data.augmentation import oriented
from modcap.data.images import DATA_REVISION, Picture, read_ahead
from modcap.data.records import Record
from modcap.data.rendering import Rendering
from modcap.data.store import FeatureStore, write_features
from modcap.models.backbones.base import Backbone
from modcap.models.linear import PackedWeights
from modcap.registry import plugin_parts
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track_batches
from modcap.utils.devices import Compute
from modcap.utils.distributed import held_by_rank_zero, on_rank_zero, shard
from modcap.utils.files import digest
from modcap.utils.plugins import code_digests

_PIXELS_PER_BATCH = {"cpu": 8 * 224**2, "gpu": 64 * 224**2}


def stored_features(
    backbone: Backbone, records: Sequence[Record], compute: Compute, rendering: Rendering, orientation: int = 0
) -> FeatureStore:
    """The store of these images' features. Those that no earlier run has made, or finished making, are made first."""
    folder = features_folder(backbone, compute, rendering)
    files = [feature_file(folder, backbone, record.image, orientation) for record in records]

    @on_rank_zero
    def missing() -> dict[Path, Path]:
        return {file: record.image for file, record in zip(files, records, strict=True) if not file.exists()}

    if missing():
        with held_by_rank_zero(making(folder)):
            if images := missing():  # Another process may have made them while this one waited.
                log(f"Extracting {backbone.spec['type']} features of {len(images)} images")
                _extract(backbone, images, compute, rendering, orientation)
    return FeatureStore(files)


def features_folder(backbone: Backbone, compute: Compute, rendering: Rendering) -> Path:
    """It is named after all that features depend on, apart from the image."""
    spec = backbone.portable_spec()
    code = [DATA_REVISION, {name: code_digests(part) for name, part in plugin_parts(spec)}]
    key = digest([code, spec, weights_digest(backbone), compute.precision, astuple(rendering)])
    return cache_entry("features", f"{spec['type']}-{key}")


def feature_file(folder: Path, backbone: Backbone, image: Path, orientation: int) -> Path:
    name = digest([backbone.identify(image), orientation])
    return folder / name[:2] / f"{name}.safetensors"


def weights_digest(network: torch.nn.Module) -> str:
    hasher = hashlib.sha256()
    for name, value in network.state_dict().items():
        hasher.update(name.encode())
        hasher.update(value.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _extract(
    backbone: Backbone, images: Mapping[Path, Path], compute: Compute, rendering: Rendering, orientation: int
) -> None:
    """Make this process's share of the feature files that are the keys of ``images``."""
    size = max(1, _PIXELS_PER_BATCH["cpu" if compute.device.type == "cpu" else "gpu"] // backbone.image_size**2)
    files = list(images)
    batches = shard([files[first : first + size] for first in range(0, len(files), size)])
    pictures = (Picture(images[file], rendering) for batch in batches for file in batch)
    packed = PackedWeights(backbone.to(compute.device).eval().parameters())
    inputs = read_ahead(backbone.read, pictures, size)
    for batch, pixels in zip(track_batches(batches, "Features of images"), inputs, strict=True):
        with torch.no_grad(), compute.autocast(), packed.in_use():
            write_features(batch, backbone(oriented(compute.put(torch.stack(pixels)), orientation)))
