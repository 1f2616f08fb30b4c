"""Rewards.

A reward maps a batch and captions ``(rows, length)`` of its images (words, the end token, padding) to what each
token earns, ``(rows, length)``. A caption's reward is the sum of its row.

A reward that reads the references also has ``of_references(batch)``: what the batch's own captions earn, when none is
compared with itself. The value network is first fitted to that.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from modcap.models.folder import ModelFolder
from modcap.registry import REWARDS, Inner
from modcap.structures import Batch
from modcap.text.vocabulary import END, PAD, Vocabulary


def trained_network(network: str | Path | nn.Module, vocabulary: Vocabulary | None) -> nn.Module:
    """A reward or value network, built or from the model folder of its stage."""
    if isinstance(network, nn.Module):
        return network
    folder = ModelFolder(network)
    if vocabulary and folder.vocabulary().fingerprint() != vocabulary.fingerprint():
        raise ValueError(f"{network} was trained with another vocabulary than the captioner's.")
    return folder.model()


def reward_of_references(reward: Any, batch: Batch) -> Tensor:
    """What ``batch.tokens`` earn after their start token, as if a policy had written them."""
    if hasattr(reward, "of_references"):
        return reward.of_references(batch)
    return reward(batch, batch.tokens[:, 1:])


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
        self.network, self.payment = trained_network(network, vocabulary).requires_grad_(False).eval(), payment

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
