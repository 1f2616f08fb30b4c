"""The feature store. A frozen backbone runs once on each image, and what it gives is kept in a file of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from modcap.data.augmentation import oriented
from modcap.data.images.picture import DATA_REVISION, Picture, read_ahead
from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.errors import DataError
from modcap.models.backbones.base import Backbone
from modcap.models.cpu import PackedWeights
from modcap.models.pretrained import use_int8, weights_digest
from modcap.registry import plugin_parts
from modcap.structures import Visual, map_tensors
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track_batches
from modcap.utils.devices import Compute
from modcap.utils.distributed import held_by_rank_zero, on_rank_zero, shard
from modcap.utils.files import atomic, digest
from modcap.utils.plugins import code_digests

_PIXELS_PER_BATCH = {"cpu": 8 * 224**2, "gpu": 64 * 224**2}


class FeatureStore:
    """Reads the stored features of a list of images. Runs with the same image and backbone share its file."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    def __getitem__(self, indices: Sequence[int]) -> Visual:
        return _read([self.files[index] for index in indices])


class AnyStore:
    """Reads each image from a random one of several stores, which show the same images in different ways."""

    def __init__(self, stores: Sequence[FeatureStore]) -> None:
        self.stores = stores

    def __getitem__(self, indices: Sequence[int]) -> Visual:
        choices = torch.randint(len(self.stores), (len(indices),)).tolist()
        return _read([self.stores[choice].files[index] for choice, index in zip(choices, indices, strict=True)])


def stored_features(
    backbone: Backbone, records: Sequence[Record], compute: Compute, rendering: Rendering, orientation: int = 0
) -> FeatureStore:
    """Give the store of these images' features, after extracting those that no earlier run has finished.

    Raises:
        DataError: They are training images, and a detector finds nothing in any of them.
    """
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
    if records and records[0].split == "train" and all(map(_is_empty, files)):
        raise DataError(
            f"{backbone.spec['type']} finds no region in any of the {len(files)} training images. "
            f"{backbone.why_no_regions()}"
        )
    return FeatureStore(files)


def features_folder(backbone: Backbone, compute: Compute, rendering: Rendering) -> Path:
    """Give the cache folder for a backbone's features. Its name hashes all that they depend on but the image."""
    spec = backbone.portable_spec()
    code = [DATA_REVISION, {name: code_digests(part) for name, part in plugin_parts(spec)}]
    key = digest([code, spec, weights_digest(backbone), compute.precision, astuple(rendering)])
    return cache_entry("features", f"{spec['type']}-{key}")


def feature_file(folder: Path, backbone: Backbone, image: Path, orientation: int) -> Path:
    name = digest([backbone.identify(image), orientation])
    return folder / name[:2] / f"{name}.safetensors"


def write_features(files: Sequence[Path], batch: Visual) -> None:
    """Write each image of ``batch`` to its file, in fp16."""
    fields = {name: value.cpu() for name, value in _in_fp16(batch)._asdict().items() if isinstance(value, Tensor)}
    for image, file in enumerate(files):
        own = {name: value[image].contiguous().clone() for name, value in fields.items()}
        with atomic(file) as partial:
            partial.write_bytes(safetensors.torch.save(own | {"size": torch.tensor([batch.height, batch.width])}))


def as_stored(visual: Visual) -> Visual:
    """Round live features as the store does, so that a new image is captioned like a stored one."""
    return in_fp32(_in_fp16(visual))


def in_fp32(visual: Visual) -> Visual:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, visual)


def _extract(
    backbone: Backbone, images: Mapping[Path, Path], compute: Compute, rendering: Rendering, orientation: int
) -> None:
    """Extract this process's shard of the features. ``images`` maps each feature file to its image."""
    if compute.precision == "int8":
        use_int8(backbone)
    size = max(1, _PIXELS_PER_BATCH["cpu" if compute.device.type == "cpu" else "gpu"] // backbone.image_size**2)
    files = list(images)
    batches = shard([files[first : first + size] for first in range(0, len(files), size)])
    pictures = (Picture(images[file], rendering) for batch in batches for file in batch)
    packed = PackedWeights(backbone.to(compute.device).eval().parameters())
    inputs = read_ahead(backbone.read, pictures, size)
    for batch, pixels in zip(track_batches(batches, "Features of images"), inputs, strict=True):
        with torch.no_grad(), compute.autocast(), packed.in_use():
            write_features(batch, backbone(oriented(compute.put(torch.stack(pixels)), orientation)))


def _is_empty(file: Path) -> bool:
    """Tell whether an image's features are regions alone, and all of those are padding."""
    fields = _read_one(file)
    return "grid" not in fields and "mask" in fields and not fields["mask"].any()


def _read(files: Sequence[Path]) -> Visual:
    images = [_read_one(file) for file in files]
    fields: dict[str, Any] = {name: torch.stack([image[name] for image in images]) for name in images[0]}
    height, width = fields.pop("size")[0].tolist()
    return in_fp32(Visual(height=height, width=width, **fields))


def _read_one(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise DataError(f"the stored features in {file} are damaged. Delete that file, and run again.") from error


def _in_fp16(visual: Visual) -> Visual:
    limit = torch.finfo(torch.half).max
    return map_tensors(lambda x: x.float().clamp(-limit, limit).half() if x.is_floating_point() else x, visual)
