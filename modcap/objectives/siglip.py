"""Rewards from a pretrained image-text model. Each is paid at the end token, so a caption is embedded once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from modcap.data.records import Record
from modcap.data.rendering import Rendering
from modcap.downloads import Resource
from modcap.models.critics import SigLIPHeads
from modcap.models.image_text import ImageText, image_text, prompted
from modcap.objectives.rewards import trained_network
from modcap.registry import REWARDS
from modcap.structures import Batch
from modcap.text.vocabulary import END, Vocabulary
from modcap.utils.devices import Compute, pick_device
from modcap.utils.nested import is_spec, walk


@REWARDS.register_module()
class SigLIPReward(nn.Module):
    """The cosine of image and caption in a pretrained SigLIP. It needs the ``hf`` extra.

    Args:
        weights: A SigLIP on the Hugging Face Hub or in a folder; by default that of the ``SigLIP`` score.
        network: In place of ``weights``: a stage that has tuned one, as ``"@siglip"``, or its model folder.
        precision: That of SigLIP alone; by default the run's.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        records: Sequence[Record],
        weights: str | None = None,
        network: str | nn.Module | None = None,
        rendering: Rendering | None = None,
        compute: Compute | None = None,
        precision: str | None = None,
    ) -> None:
        super().__init__()
        if weights is not None and network is not None:
            raise ValueError("give weights or network, not both. A tuned network knows its own SigLIP.")
        heads = SigLIPHeads(weights) if network is None else trained_network(network, None)
        if not isinstance(heads, SigLIPHeads):
            raise ValueError(f"{network} is no tuned SigLIP. Name a stage of _stages_/siglip.")
        if precision is not None:
            compute = Compute(compute.device if compute else pick_device(), precision)
        self.vocabulary, self.siglip = vocabulary, image_text(heads.weights, compute)
        # These stay on the CPU with the embeddings, and out of checkpoints.
        self.tune_texts: Callable[[Tensor], Tensor] = heads.requires_grad_(False).embed_texts
        self.images = heads.embed_images(self.siglip.stored_images([record.image for record in records], rendering))

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        return self._pay(batch, tokens, _embedded_once(self.siglip, tuple(self._captions(tokens))))

    def of_references(self, batch: Batch) -> Tensor:
        """True captions come again in every epoch and every run, so their embeddings are stored."""
        tokens = batch.tokens[:, 1:]
        return self._pay(batch, tokens, self.siglip.stored_texts(self._captions(tokens)))

    def _captions(self, tokens: Tensor) -> list[str]:
        return prompted(self.vocabulary.decode(row) for row in tokens.tolist())

    def _pay(self, batch: Batch, tokens: Tensor, texts: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # Advantages are small differences of cosines.
            scores = self.scores(batch.indices.cpu(), self.tune_texts(texts).unflatten(0, (len(batch.indices), -1)))
        return (tokens == END) * scores.reshape(-1, 1).to(tokens.device)

    def scores(self, images: Tensor, texts: Tensor) -> Tensor:
        """``(images, captions)``, for the records numbered ``images`` and ``texts``, ``(images, captions, dim)``."""
        return (texts * self.images[images, None]).sum(dim=-1)


@REWARDS.register_module()
class SigLIPRankReward(SigLIPReward):
    """How well a caption tells its own image from the training images that look most like it.

    It is the log-probability of the own image under a softmax of the cosines, times the temperature. So it has a
    cosine's scale, and nears 0 once the own image leads. It says nothing of fluency: use it beside CIDEr.

    Args:
        neighbours: How many other images compete.
        temperature: Of the softmax. The default is near SigLIP's own.
    """

    def __init__(self, neighbours: int = 8, temperature: float = 0.01, **options: Any) -> None:
        if neighbours < 1 or temperature <= 0:
            raise ValueError("expected neighbours >= 1 and temperature > 0.")
        super().__init__(**options)
        self.neighbours, self.temperature = min(neighbours, len(self.images) - 1), temperature

    def scores(self, images: Tensor, texts: Tensor) -> Tensor:
        likeness = (self.images[images] @ self.images.T).scatter(1, images[:, None], torch.inf)
        own_then_others = self.images[likeness.topk(1 + self.neighbours).indices]
        return self.temperature * (texts @ own_then_others.mT / self.temperature).log_softmax(dim=-1)[..., 0]


@lru_cache(maxsize=1)
def _embedded_once(siglip: ImageText, texts: tuple[str, ...]) -> Tensor:
    """The rewards in a ``WeightedSum`` ask for the same captions in turn."""
    return siglip.embed_texts(texts)


def siglip_files(config: Any) -> list[Resource]:
    """The files of each SigLIP that the rewards in ``config`` name. A tuned one's are listed by its own stage."""
    specs = (spec for spec in filter(is_spec, walk(config)) if spec.get("network") is None)
    own = (spec for spec in specs if issubclass(REWARDS.get(str(spec["type"])) or object, SigLIPReward))
    return [file for spec in own for file in image_text(spec.get("weights")).downloads()]
