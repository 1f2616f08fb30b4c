"""Backbones, encoders, decoders and the models assembled from them."""

from modcap.models.backbones.base import Backbone, normalize
from modcap.models.backbones.timm import Timm
from modcap.models.decoders.base import Decoder, State

__all__ = ["Backbone", "Decoder", "State", "Timm", "normalize"]
