"""Backbones, encoders, decoders and the models assembled from them."""

from modcap.downloads import model_files
from modcap.models.backbones.base import Backbone, normalize
from modcap.models.backbones.timm import Timm
from modcap.models.decoders.base import Decoder, State, all_features, with_features
from modcap.models.decoders.packed import PackedDecoder
from modcap.models.decoders.words import Packing
from modcap.models.families import Family
from modcap.models.layers import masked_mean, sinusoids
from modcap.models.linear import Linear
from modcap.models.pretrained import Pretrained

__all__ = [
    "Backbone",
    "Decoder",
    "Family",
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
