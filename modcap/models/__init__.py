"""Backbones, encoders, decoders and the models assembled from them."""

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
