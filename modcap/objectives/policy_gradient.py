"""Reinforcement learning: advantage actor-critic, and self-critical training."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modcap.data.records import Record
from modcap.models.caption import CaptionModel
from modcap.models.decoders.base import Decoder
from modcap.models.decoders.packed import Packing
from modcap.objectives.cross_entropy import cross_entropy
from modcap.objectives.rewards import trained_network
from modcap.registry import LOSSES, REWARDS, Inner
from modcap.search.base import length_for
from modcap.search.beam import BeamSearch
from modcap.search.sampling import Sampling
from modcap.structures import Batch, Visual, map_tensors
from modcap.text.vocabulary import PAD, START, Vocabulary
from modcap.utils.distributed import batch_mean

_LEAST_LENGTH = 20


class Rollouts(NamedTuple):
    """Sampled captions. Each tensor is ``(rows, length)``, and ``real`` is ``False`` on padding."""

    inputs: Tensor
    real: Tensor
    rewards: Tensor


class PolicyGradient(nn.Module, ABC):
    """Sample captions, and make each token likelier by its advantage.

    Args:
        reward: What the tokens earn.
        samples: Captions drawn for each image.
        max_length: A sample that reaches this many words is ended there. By default it has room for the longest of
            the training captions, and for 20 words at least.
        temperature: Below 1, the policy is a sharper form of the model, and its samples are nearer to what a search
            finds. Training then spends fewer updates on words that a search would never pick.
        entropy_weight: A bonus for staying undecided, against collapse to a few captions.
        xe_weight: A cross-entropy term on the references, against gaming the reward.
        kl_weight: A penalty on each step's KL divergence from the starting policy, against the same. It keeps a frozen
            copy of the encoder and the decoder.
    """

    part_arguments: ClassVar = {"reward": Inner(REWARDS)}

    def __init__(
        self,
        reward: nn.Module,
        samples: int = 5,
        max_length: int | None = None,
        temperature: float = 1.0,
        entropy_weight: float = 0.0,
        xe_weight: float = 0.0,
        vocabulary: Vocabulary | None = None,
        kl_weight: float = 0.0,
        starting_model: CaptionModel | None = None,
        records: Sequence[Record] = (),
    ) -> None:
        super().__init__()
        if max_length is None:
            captions = (caption for record in records for caption in record.captions)
            max_length = length_for(captions, vocabulary, _LEAST_LENGTH) if vocabulary else _LEAST_LENGTH
        if kl_weight < 0:
            raise ValueError("kl_weight cannot be negative.")
        self.kl_weight = kl_weight
        self.start = _frozen_copy(starting_model) if kl_weight else None
        self.reward, self.samples, self.entropy_weight, self.xe_weight = reward, samples, entropy_weight, xe_weight
        self.sampling = Sampling(n_best=samples, temperature=temperature, max_length=max_length, vocabulary=vocabulary)

    @abstractmethod
    def advantages(
        self, rollouts: Rollouts, batch: Batch, decoder: Decoder, encoded: Visual
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Give each token's advantage ``(rows, length)``, and any further terms."""

    def forward(self, model: CaptionModel, batch: Batch) -> dict[str, Tensor]:
        # Without dropout, the policy that is updated is the one that drew the samples.
        training = model.training
        encoded = model.eval().encoder(batch.visual)
        tokens = self.sampling.draw(model.decoder, encoded).tokens.flatten(0, 1)
        rollouts = Rollouts(F.pad(tokens[:, :-1], (1, 0), value=START), tokens != PAD, self.reward(batch, tokens))
        advantages, terms = self.advantages(rollouts, batch, model.decoder, encoded)

        log_probs = self._log_policy(model.decoder, encoded, rollouts)
        packing = Packing.of(rollouts.real, len(log_probs))
        advantages = packing.pack(advantages.detach())
        chosen = log_probs.gather(1, packing.pack(tokens)[:, None])[:, 0]
        with torch.set_grad_enabled(bool(self.entropy_weight)):
            entropy = -batch_mean((log_probs.exp() * log_probs).sum(dim=-1))
        terms["loss_policy"] = -batch_mean(advantages * chosen) - self.entropy_weight * entropy
        if self.start is not None:
            with torch.no_grad():
                start: Any = self.start.eval()
                at_start = self._log_policy(start.decoder, start.encoder(batch.visual), rollouts)
            divergence = batch_mean((log_probs.exp() * (log_probs - at_start)).sum(dim=-1))
            terms |= {"loss_kl": self.kl_weight * divergence, "kl": divergence.detach()}
        model.train(training)
        if self.xe_weight:
            terms["loss_xe"] = self.xe_weight * cross_entropy(model.decoder, model.encoder(batch.visual), batch)
        return terms | {
            "reward": rollouts.rewards.sum(dim=1).mean(),
            "advantage": advantages.mean(),
            "entropy": entropy.detach(),
            "length": rollouts.real.sum(dim=1).float().mean() - 1,
        }

    def _log_policy(self, decoder: Decoder, encoded: Visual, rollouts: Rollouts) -> Tensor:
        """Give log-probabilities ``(tokens, vocabulary)`` under the rules that the sampling kept."""
        logits = decoder.logits_at(encoded, rollouts.inputs, rollouts.real).float() / self.sampling.temperature
        # Each step's rule, with the words that came before it. Any number stands for the scores of allowed tokens.
        scores = logits.new_zeros(len(rollouts.inputs), logits.shape[1])
        steps = (rollouts.inputs[:, 1 : step + 1] for step in range(rollouts.inputs.shape[1]))
        banned = torch.stack([self.sampling.allowed(scores, words).isinf() for words in steps], dim=1)
        return logits.masked_fill(Packing.of(rollouts.real, len(logits)).pack(banned), -1e9).log_softmax(dim=-1)

    def mean_of_others(self, values: Tensor) -> Tensor:
        """Give, for each of ``values``, ``(rows,)``, the mean over the other samples of its image."""
        by_image = values.view(-1, self.samples)
        return ((by_image.sum(dim=1, keepdim=True) - by_image) / (self.samples - 1)).flatten()


@LOSSES.register_module()
class A2C(PolicyGradient):
    """Advantage actor-critic: policy and value network learn from every batch of rollouts (A2C, eq. 3 and 17).

    Args:
        critic: The value stage, as ``"@value"``, or its model folder.
        discount: The paper's gamma.
        gae_lambda: 0 takes the one-step TD error as the advantage, as the paper does; 1 takes the whole return
            less the value, which is noisier but does not depend on the critic being right.
        center: Subtract the mean advantage of the image's other samples. This removes the critic's error on
            that image, which is large for a reward whose references it cannot see.
    """

    def __init__(
        self,
        reward: nn.Module,
        critic: str | nn.Module,
        discount: float = 1.0,
        gae_lambda: float = 0.0,
        center: bool = False,
        vocabulary: Vocabulary | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reward, vocabulary=vocabulary, **options)
        if not (0 <= discount <= 1 and 0 <= gae_lambda <= 1) or (center and self.samples < 2):
            raise ValueError("discount and gae_lambda must lie between 0 and 1, and center needs 2 samples or more.")
        self.critic = trained_network(critic, vocabulary)
        self.discount, self.gae_lambda, self.center = discount, gae_lambda, center

    def advantages(
        self, rollouts: Rollouts, batch: Batch, decoder: Decoder, encoded: Visual
    ) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, real, rewards = rollouts
        # After the end token, the value is 0.
        values = self.critic(map_tensors(Tensor.detach, batch.visual), inputs) * real
        now = values.detach()
        errors = rewards + self.discount * F.pad(now[:, 1:], (0, 1)) - now
        advantages = discounted_sums(errors, self.discount * self.gae_lambda)
        pack = Packing.of(real).pack
        terms = {
            "loss_value": batch_mean(pack(values - (now + advantages)) ** 2),
            "explained_variance": explained_variance(pack(now), pack(discounted_sums(rewards, self.discount))),
        }
        if self.center:
            advantages = advantages - self.mean_of_others(advantages.sum(dim=1) / real.sum(dim=1))[:, None]
        return advantages, terms


@LOSSES.register_module()
class SelfCritical(PolicyGradient):
    """Self-critical training: a caption's advantage is its reward less a baseline of the model's own.

    Args:
        baseline: The reward of the ``"greedy"`` caption, or the ``"mean"`` of the image's other samples.
    """

    def __init__(self, reward: nn.Module, baseline: Literal["greedy", "mean"] = "mean", **options: Any) -> None:
        super().__init__(reward, **options)
        if baseline == "mean" and self.samples < 2:
            raise ValueError('the "mean" baseline needs 2 samples or more.')
        self.baseline = baseline

    def advantages(
        self, rollouts: Rollouts, batch: Batch, decoder: Decoder, encoded: Visual
    ) -> tuple[Tensor, dict[str, Tensor]]:
        totals = rollouts.rewards.sum(dim=1)
        if self.baseline == "mean":
            baseline = self.mean_of_others(totals)
        else:
            search = BeamSearch(1, max_length=self.sampling.max_length, vocabulary=self.sampling.vocabulary)
            greedy = search(decoder, encoded).tokens[:, 0]
            baseline = self.reward(batch, greedy).sum(dim=1).repeat_interleave(self.samples)
        return (totals - baseline)[:, None].expand_as(rollouts.rewards), {}


def _frozen_copy(model: CaptionModel | None) -> nn.Module:
    if model is None:
        raise ValueError("kl_weight needs the starting_model.")
    return copy.deepcopy(nn.ModuleDict({"encoder": model.encoder, "decoder": model.decoder})).requires_grad_(False)


def discounted_sums(values: Tensor, factor: float) -> Tensor:
    """Give, for each step of ``(rows, length)``, its value plus ``factor`` times the next step's sum."""
    steps = torch.arange(values.shape[1], device=values.device)
    powers = (factor ** (steps - steps[:, None]).clamp(min=0)).triu()
    return (values[:, None] * powers).sum(dim=-1)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """Give 1 for a critic that foresees the returns, and 0 for one that does no better than their mean."""
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-8)
