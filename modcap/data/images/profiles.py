"""Converts colours from an image's embedded ICC profile to sRGB, which is what models were trained on."""

import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # Pillow's mode for each of ICC's colour spaces.
_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_ROUNDING = 2  # The many profiles that are called sRGB differ by so many levels.


class Profile(NamedTuple):
    """A colour profile that differs from sRGB. ``mode`` is that of the images that it is for."""

    mode: str
    transform: ImageCms.ImageCmsTransform

    def to_srgb(self, image: Image.Image) -> Image.Image:
        return self.transform.apply(image if image.mode == self.mode else image.convert(self.mode))


@lru_cache(maxsize=16)
def read_profile(content: bytes | None) -> Profile | None:
    """Read an ICC profile. Give ``None`` if it would change nothing, or is damaged: browsers ignore those too."""
    if not content:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(content))
        mode = _MODES[source.profile.xcolor_space.strip()]
        profile = Profile(mode, ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB"))
    except (OSError, KeyError, TypeError, ValueError, ImageCms.PyCMSError):
        return None
    colours = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(profile.to_srgb(probe), int) - np.asarray(probe.convert("RGB"))
    return profile if np.abs(change).max() > _ROUNDING else None
