"""This module resizes and standardises images as a published model's processor does, without running its code."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from modcap.downloads.resources import fetch_all, model_files, optional_file
from modcap.utils.files import read_json

_CLIP = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The processors whose resizing is known, each with its values for the settings that a file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {"CLIP": _CLIP, "Llava": _CLIP, "Siglip": {"size": 224}}


@dataclass
class Resizing:
    """How an image becomes a model's square.

    Args:
        resample: Pillow's number for the filter.
        shortest_edge: The image is scaled until its shorter side is this long, and its centre is cropped. With
            ``None``, the whole image is squashed.
        padding: The colour with which it is first padded to a square, if it is.
    """

    resample: int = Image.Resampling.BICUBIC
    shortest_edge: int | None = None
    padding: list[int] | None = None

    def __post_init__(self) -> None:
        self.resample = Image.Resampling(self.resample).value

    def apply(self, image: Image.Image, side: int) -> Image.Image:
        if self.padding is not None:
            square = Image.new("RGB", (max(image.size),) * 2, tuple(self.padding))
            square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
            image = square
        if self.shortest_edge is None:
            return image.resize((side, side), self.resample)
        # Only the part that the crop keeps is scaled, as a long strip would otherwise grow to gigabytes.
        starts, ends = [], []
        for length in image.size:
            scaled = int(self.shortest_edge * length / min(image.size))
            margin = (scaled - side) // 2
            starts.append(margin * length / scaled)
            ends.append((margin + side) * length / scaled)
        return image.resize((side, side), self.resample, box=(starts[0], starts[1], ends[0], ends[1]))


@dataclass(frozen=True)
class ImageProcessor:
    """The ``settings`` of the image processor of the model ``name``."""

    settings: Mapping[str, Any]
    name: str = "the model"

    @classmethod
    def read(cls, weights: str | None, revision: str | None) -> Self:
        """Read the settings of a model on the Hub or in a folder. transformers 5 puts them in the whole processor's."""
        if weights is None:
            return cls({})
        whole = optional_file(weights, revision, "processor_config.json")
        if whole and (settings := read_json(whole).get("image_processor")):
            return cls(settings, weights)
        fetch_all(files := model_files(weights, revision, "preprocessor_config.json"))
        return cls(read_json(files[0].fetch()), weights)

    @property
    def kind(self) -> str:
        """The start of its class's name, such as ``CLIP``."""
        name = self.settings.get("image_processor_type") or self.settings.get("feature_extractor_type") or ""
        return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))

    def colours(self) -> dict[str, list[float]]:
        """Give the ``image_mean`` and ``image_std`` that standardise values from 0 to 1 as the processor does."""
        settings = self._with_defaults(self.kind)
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        scale = 1.0 if math.isclose(factor, 1 / 255, rel_tol=1e-6) else 255 * factor
        colours = {}
        for key, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
            values = settings.get(key, 0.5) if settings.get("do_normalize", True) else neutral
            colours[key] = [value / scale for value in (values if isinstance(values, list | tuple) else [values] * 3)]
        return colours

    def resizing(self, side: int, default_kind: str = "") -> Resizing:
        """Give the resizing that equals the processor's, or raise ``ValueError`` if there is none."""
        kind = self.kind or default_kind
        if kind not in _DEFAULTS:
            raise ValueError(
                f'the image processor of {self.name} is of type "{kind or "unknown"}", which is not supported. '
                f"These are: {', '.join(_DEFAULTS)}."
            )
        settings = self._with_defaults(kind)
        size, square = settings["size"], {"height": side, "width": side}
        if isinstance(size, int):
            size = {"height": size, "width": size} if kind == "Siglip" else {"shortest_edge": size}
        size = {key: value for key, value in size.items() if value is not None}
        crop = settings.get("crop_size") if settings.get("do_center_crop") else None
        pads = kind == "Llava" and settings.get("do_pad")
        padding = [int(255 * value) for value in settings["image_mean"]] if pads else None
        resample = settings.get("resample", Image.Resampling.BICUBIC)
        if settings.get("do_resize", True):
            if size == square and crop in (None, side, square):
                return Resizing(resample, padding=padding)
            if size.keys() == {"shortest_edge"} and size["shortest_edge"] >= side and crop in (side, square):
                return Resizing(resample, size["shortest_edge"], padding)
        raise ValueError(
            f"the image processor of {self.name} does not scale every image to the tower's square of {side} pixels, "
            "which is not supported. Choose another model."
        )

    def _with_defaults(self, kind: str) -> dict[str, Any]:
        return _DEFAULTS.get(kind, {}) | {key: value for key, value in self.settings.items() if value is not None}
