"""Backbones, encoders, decoders and the models assembled from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modcap.downloads.resources import model_files
    from modcap.models.backbones.base import Backbone, normalize
    from modcap.models.backbones.timm import Timm
    from modcap.models.cpu import Linear
    from modcap.models.decoders.base import Decoder, State, all_features, with_features
    from modcap.models.decoders.packed import PackedDecoder, Packing
    from modcap.models.layers import masked_mean, sinusoids
    from modcap.models.pretrained import Pretrained
    from modcap.models.regression import CiderRegression, Kernel
    from modcap.models.vlm.families import Family

__all__ = [
    "Backbone",
    "CiderRegression",
    "Decoder",
    "Family",
    "Kernel",
    "Linear",
    "PackedDecoder",
    "Packing",
    "Pretrained",
    "State",
    "Timm",
    "all_features",
    "masked_mean",
    "model_files",
    "normalize",
    "sinusoids",
    "with_features",
]

# The regression needs no torch, and the review page refits it, so each name is imported on first use.
_MODULES = {
    "Backbone": "modcap.models.backbones.base",
    "CiderRegression": "modcap.models.regression",
    "Decoder": "modcap.models.decoders.base",
    "Family": "modcap.models.vlm.families",
    "Kernel": "modcap.models.regression",
    "Linear": "modcap.models.cpu",
    "PackedDecoder": "modcap.models.decoders.packed",
    "Packing": "modcap.models.decoders.packed",
    "Pretrained": "modcap.models.pretrained",
    "State": "modcap.models.decoders.base",
    "Timm": "modcap.models.backbones.timm",
    "all_features": "modcap.models.decoders.base",
    "masked_mean": "modcap.models.layers",
    "model_files": "modcap.downloads.resources",
    "normalize": "modcap.models.backbones.base",
    "sinusoids": "modcap.models.layers",
    "with_features": "modcap.models.decoders.base",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'modcap.models' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
