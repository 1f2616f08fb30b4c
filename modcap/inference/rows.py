"""Makes a row of the output from a result."""

import re
from collections.abc import Mapping
from typing import Any

from modcap.inference.journal import Fields
from modcap.inference.types import Caption

# modcap's own fields, and the two that a GeoPackage keeps for itself.
_TAKEN = re.compile(
    r"image|feature|caption|confidence|unfamiliar|keywords|alternatives|runner_up_.*|geometry|crs|fid|geom"
)


def caption_fields(caption: Caption, with_confidence: bool) -> Fields:
    fields: Fields = {"caption": caption.text}
    if with_confidence and caption.confidence is not None:
        fields["confidence"] = round(caption.confidence, 4)
    if with_confidence and caption.unfamiliar is not None:
        fields["unfamiliar"] = caption.unfamiliar
    if caption.keywords is not None:
        fields["keywords"] = list(caption.keywords)
    if caption.alternatives:
        fields["alternatives"] = [caption_fields(other, with_confidence) for other in caption.alternatives]
    return fields


def feature_fields(feature: int, own: Mapping[str, Any]) -> Fields:
    """Give a feature's id and its own fields."""
    return {"feature": feature} | under_free_names(own)


def under_free_names(own: Mapping[str, Any]) -> Fields:
    """Name a layer's fields as a row does. A name that is taken, in any case, gets ``source_`` before it."""
    fields: Fields = {}
    for name, value in own.items():
        while _TAKEN.fullmatch(name.lower()) or name.lower() in map(str.lower, fields):
            name = f"source_{name}"
        fields[name] = value
    return fields
