"""A reward pays a caption in reinforcement learning: the learned cosine, CIDEr-D, SigLIP's cosine, or a sum of them.

A reward maps a batch and captions ``(rows, length)`` of its images (words, the end token, padding) to what each
token earns, ``(rows, length)``. A caption's reward is the sum of its row.

A reward that reads the references also has ``of_references(batch)``: what the batch's own captions earn, when none is
compared with itself. The value network is first fitted to that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from modcap.data.images.rendering import Rendering
from modcap.data.records import Record
from modcap.downloads.resources import Resource
from modcap.models.critics import SigLIPHeads
from modcap.models.folder import ModelFolder
from modcap.models.siglip import ImageText, image_text, prompted
from modcap.registry import REWARDS, Inner
from modcap.structures import Batch
from modcap.text.cider import DocumentFrequency, cider_d, norms
from modcap.text.scored_words import ScoredWords
from modcap.text.vocabulary import END, PAD, Vocabulary, before_end
from modcap.utils.devices import Compute, pick_device, send
from modcap.utils.nested import is_spec, walk

_IMAGES_AT_ONCE = 256


def trained_network(network: str | Path | nn.Module, vocabulary: Vocabulary | None) -> nn.Module:
    """Load a reward or value network from the model folder of its stage, unless it is built already."""
    if isinstance(network, nn.Module):
        return network
    folder = ModelFolder(network)
    if vocabulary and folder.vocabulary().fingerprint() != vocabulary.fingerprint():
        raise ValueError(f"{network} was trained with another vocabulary than the captioner's.")
    return folder.model()


def reward_of_references(reward: Any, batch: Batch) -> Tensor:
    """Give what ``batch.tokens`` earn after their start token, as if a policy had written them."""
    if hasattr(reward, "of_references"):
        return reward.of_references(batch)
    return reward(batch, batch.tokens[:, 1:])


def siglip_files(config: Any) -> list[Resource]:
    """List the files of each SigLIP that the rewards in ``config`` name. A tuned one's own stage lists its files."""
    specs = (spec for spec in filter(is_spec, walk(config)) if spec.get("network") is None)
    own = (spec for spec in specs if issubclass(REWARDS.get(str(spec["type"])) or object, SigLIPReward))
    return [file for spec in own for file in image_text(spec.get("weights")).downloads()]


@REWARDS.register_module()
class CosineReward(nn.Module):
    """The cosine of image and caption in a trained, frozen ``RewardNetwork`` (A2C, eq. 15).

    Args:
        network: The reward stage, as ``"@reward"``, or its model folder.
        payment: ``"end"`` pays the whole caption's cosine at its end token; ``"increase"`` pays each token what
            it adds, which sums to the same; ``"every"`` pays each prefix's cosine, and so rewards length.
    """

    def __init__(
        self,
        network: str | nn.Module,
        payment: Literal["end", "increase", "every"] = "increase",
        vocabulary: Vocabulary | None = None,
    ) -> None:
        super().__init__()
        self.network = trained_network(network, vocabulary).requires_grad_(False).eval()
        self.payment = payment

    def train(self, mode: bool = True) -> "CosineReward":
        return super().train(False)

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            cosines = self.network(batch.visual, tokens)
        if self.payment == "increase":
            cosines = cosines.diff(prepend=torch.zeros_like(cosines[:, :1]))
        return cosines * (tokens == END if self.payment == "end" else tokens != PAD)


@REWARDS.register_module()
class WeightedSum(nn.Module):
    """Several rewards, each times its weight."""

    part_arguments: ClassVar = {"rewards": Inner(REWARDS)}

    def __init__(self, rewards: Sequence[nn.Module], weights: Sequence[float]) -> None:
        super().__init__()
        if not rewards or len(rewards) != len(weights):
            raise ValueError(f"expected one weight for each of the {len(rewards)} rewards, not {len(weights)}.")
        self.rewards, self.factors = nn.ModuleList(rewards), list(weights)

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        return self._sum(reward(batch, tokens) for reward in self.rewards)

    def of_references(self, batch: Batch) -> Tensor:
        return self._sum(reward_of_references(reward, batch) for reward in self.rewards)

    def _sum(self, terms: Iterable[Tensor]) -> Tensor:
        return torch.stack([factor * term for factor, term in zip(self.factors, terms, strict=True)]).sum(dim=0)


@REWARDS.register_module()
class CiderReward(nn.Module):
    """CIDEr-D against the image's references, paid at the end token. Frequencies are the training split's.

    Args:
        score_end: Count the end token as a word. Without it, a policy learns to stop at "a dog with a".
    """

    def __init__(self, vocabulary: Vocabulary, records: Sequence[Record], score_end: bool = True) -> None:
        super().__init__()
        self.vocabulary, self.records = vocabulary, records
        self.words = ScoredWords(vocabulary, with_end=score_end)
        self.references = [self.words.of_texts(record.captions) for record in records]
        self.frequency = DocumentFrequency(self.references)
        self.norms: list[np.ndarray] = []
        for first in range(0, len(records), _IMAGES_AT_ONCE):
            references = self.references[first : first + _IMAGES_AT_ONCE]
            padded = norms(_stacked(references), self.frequency)
            self.norms += [own[: len(captions)] for own, captions in zip(padded, references, strict=True)]

    def forward(self, batch: Batch, tokens: Tensor) -> Tensor:
        return (tokens == END) * send(self.scores(batch.indices.tolist(), tokens).float(), tokens.device)[:, None]

    def of_references(self, batch: Batch) -> Tensor:
        """Score each of the batch's captions against its image's others, as a policy's would be against all."""
        images, tokens = batch.indices.tolist(), batch.tokens[:, 1:]
        similarities = self._similarities(images, tokens)
        rows = tokens.unflatten(0, (len(images), -1)).tolist()
        for image, own_rows, own_similarities in zip(images, rows, similarities, strict=True):
            references = [self.vocabulary.encode(caption) for caption in self.records[image].captions]
            for row, similarity in zip(own_rows, own_similarities, strict=True):
                if END in row:  # A row of padding has none.
                    similarity[references.index(before_end(row))] = 0
        others = torch.tensor([max(1, len(self.references[image]) - 1) for image in images])
        scores = similarities.sum(dim=-1) / others[:, None]
        return (tokens == END) * send(scores.reshape(-1, 1).float(), tokens.device)

    def scores(self, images: Sequence[int], tokens: Tensor) -> Tensor:
        """Give the CIDEr-D ``(rows,)`` of image-major captions of the records numbered ``images``."""
        counts = torch.tensor([len(self.references[image]) for image in images])
        return (self._similarities(images, tokens).sum(dim=-1) / counts[:, None]).flatten()

    def _similarities(self, images: Sequence[int], tokens: Tensor) -> Tensor:
        """Give ``(images, captions, references)``: CIDEr-D against each reference alone, and 0 against padding."""
        references = [self.references[image] for image in images]
        # Axes: image, caption, reference, position.
        words = self.words.of_tokens(tokens)
        candidates = words.reshape(len(images), -1, 1, words.shape[-1])
        padded_norms = _stacked([self.norms[image] for image in images])[:, None]
        return torch.from_numpy(cider_d(candidates, _stacked(references)[:, None], padded_norms, self.frequency))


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
        """Pay the true captions from stored embeddings, as they come again in every epoch and every run."""
        tokens = batch.tokens[:, 1:]
        return self._pay(batch, tokens, self.siglip.stored_texts(self._captions(tokens)))

    def _captions(self, tokens: Tensor) -> list[str]:
        return prompted(self.vocabulary.decode(row) for row in tokens.tolist())

    def _pay(self, batch: Batch, tokens: Tensor, texts: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # Advantages are small differences of cosines.
            scores = self.scores(batch.indices.cpu(), self.tune_texts(texts).unflatten(0, (len(batch.indices), -1)))
        return (tokens == END) * send(scores.reshape(-1, 1), tokens.device)

    def scores(self, images: Tensor, texts: Tensor) -> Tensor:
        """Score ``texts``, ``(images, captions, dim)``, against the records numbered ``images``: one number each."""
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
    """Embed texts and keep the last result, as the rewards in a ``WeightedSum`` ask for the same captions in turn."""
    return siglip.embed_texts(texts)


def _stacked(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Stack the images' tables, which have a row for each caption, as ``(images, captions, columns)`` with padding."""
    count, length = (max(table.shape[axis] for table in tables) for axis in (0, 1))
    stack = np.full((len(tables), count, length), PAD, tables[0].dtype)
    for place, table in zip(stack, tables, strict=True):
        place[: len(table), : table.shape[1]] = table
    return stack
