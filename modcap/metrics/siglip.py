"""Scores a caption against its image: CLIPScore and RefCLIPScore (Hessel et al. 2021), with SigLIP for CLIP."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from modcap.metrics.itemized import Itemized
from modcap.metrics.predictions import Images
from modcap.registry import METRICS

if TYPE_CHECKING:
    from modcap.models.siglip import ImageText

# CLIPScore stretches CLIP's cosines, which lie between 0 and 0.4, by 2.5. SigLIP's lie within about 0.2 of 0.
_STRETCH, _LOWEST_COSINE = 2.5, -0.2


@METRICS.register_module()
class SigLIP:
    """How well a caption fits its image, with no references. It needs the ``hf`` extra."""

    needs_images, needs_references = True, False

    def __call__(self, references: Sequence[Sequence[str]], predictions: Sequence[str], images: Images) -> Itemized:
        return Itemized({"SigLIP": _fit_to_image(predictions, images)})


@METRICS.register_module()
class RefSigLIP(SigLIP):
    """The harmonic mean of ``SigLIP`` and the caption's cosine with its nearest reference."""

    needs_references = True

    def __call__(self, references: Sequence[Sequence[str]], predictions: Sequence[str], images: Images) -> Itemized:
        to_image = _fit_to_image(predictions, images)
        places = {text: place for place, text in enumerate(dict.fromkeys(t for own in references for t in own))}
        wanted, said = _embedded(list(places), images), _embedded(predictions, images)
        nearest = [(wanted[[places[t] for t in own]] @ row).max() for own, row in zip(references, said, strict=True)]
        to_reference = np.maximum(nearest, 0)
        return Itemized({"RefSigLIP": 2 * to_image * to_reference / np.maximum(to_image + to_reference, 1e-12)})


def _fit_to_image(predictions: Sequence[str], images: Images) -> np.ndarray:
    seen = _model(images).stored_images(images.files, images.rendering).numpy()
    cosines = (seen * _embedded(predictions, images)).sum(axis=1, dtype=float)
    has_words = [any(map(str.isalnum, text)) for text in predictions]
    return _STRETCH * np.maximum(cosines - _LOWEST_COSINE, 0) * has_words


def _embedded(captions: Sequence[str], images: Images) -> np.ndarray:
    from modcap.models.siglip import prompted

    return _model(images).stored_texts(prompted(captions)).numpy()


def _model(images: Images) -> "ImageText":
    # Imported late, as the other scores do without the models.
    from modcap.models.siglip import image_text
    from modcap.utils.devices import Compute, pick_device

    return image_text(compute=Compute(pick_device(images.device), images.precision))
