import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modcap.data import Record
from modcap.data.batches import caption_rows
from modcap.models import Decoder
from modcap.models.critics import RewardNetwork, ValueNetwork
from modcap.models.folder import build_model
from modcap.objectives.policy_gradient import A2C, SelfCritical
from modcap.objectives.rewards import CosineReward, WeightedSum
from modcap.registry import LOSSES
from modcap.search import Hypotheses
from modcap.search.beam import BeamSearch
from modcap.structures import Batch, Visual
from modcap.testing import random_visual
from modcap.text.vocabulary import END, PAD
from modcap.text.words import Words

ONE_IMAGE = Batch(torch.arange(1), Visual(torch.ones(1, 1, 2), 1, 1), None, None, None)


class Policy(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.encoder, self.decoder = nn.Identity(), decoder


class Table(Decoder):
    """Free logits for each position and each channel of the image."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2, 5, 7))

    def forward(self, visual, tokens):
        logits = torch.einsum("ic,ctv->itv", visual.grid[:, 0], self.logits[:, : tokens.shape[1]])
        return logits.repeat_interleave(len(tokens) // len(logits), dim=0)


class Fixed(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, _, tokens):
        return self.values


def worked(kind, **options):
    """Two rollouts of a uniform policy: three choices for the first token, and four after it."""
    objective = kind(Fixed([[1.0, 0, 2], [0, 1, 0]]).requires_grad_(False), samples=2, **options)
    objective.sampling.draw = lambda *_: Hypotheses(torch.tensor([[[4, 5, END], [6, END, PAD]]]), None)
    policy = Policy(Table())
    return objective(policy, ONE_IMAGE), policy


def policy_loss(first, later):
    return (sum(first) * math.log(3) + sum(later) * math.log(4)) / 5


def test_a2c_loss_on_a_case_worked_by_hand():
    critic = Fixed([[2.0, 1, 3], [1, 2, 99]])
    terms, policy = worked(A2C, critic=critic, discount=0.5, entropy_weight=0.1)
    # r + V' / 2 - V is -0.5, 0.5, -1 in the first rollout, and 0, -1 in the second.
    entropy = (2 * math.log(3) + 3 * math.log(4)) / 5
    expected = {
        "loss_policy": policy_loss([-0.5, 0], [0.5, -1, -1]) - 0.1 * entropy,
        "loss_value": (0.25 + 0.25 + 1 + 0 + 1) / 5,
        "explained_variance": 1 - 0.14 / 0.26,  # The returns are 1.5, 1, 2 and 0.5, 1.
        "reward": 2,
        "advantage": -0.4,
        "entropy": entropy,
        "length": 1.5,
    }
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)

    terms["loss_policy"].backward()
    assert critic.values.grad is None, "the advantage must carry no gradient"
    policy.zero_grad()
    terms["loss_value"].backward()
    assert policy.decoder.logits.grad is None
    assert_close(critic.values.grad, torch.tensor([[0.5, -0.5, 1], [0, 1, 0]]) * 2 / 5)


def test_whole_returns_and_centring_worked_by_hand():
    terms, _ = worked(A2C, critic=Fixed([[2.0, 1, 2], [1, 2, 99]]), gae_lambda=1.0, center=True)
    # Returns less values are 1, 1, 0 and 0, -1, whose means are 2/3 and -1/2.
    assert terms["loss_policy"].item() == pytest.approx(policy_loss([1.5, -2 / 3], [1.5, 0.5, -5 / 3]))


def test_self_critical_loss_worked_by_hand():
    assert worked(SelfCritical)[0]["loss_policy"].item() == pytest.approx(policy_loss([2, -2], [2, 2, -2]))


def test_a_temperature_sharpens_the_policy_that_is_sampled_and_the_one_that_learns():
    objective, policy = (
        SelfCritical(Fixed([[1.0, 0]] * 1000), samples=1000, max_length=1, temperature=0.5),
        Policy(Table()),
    )
    policy.decoder.logits.data[0, 0, 4] = math.log(2)  # Odds of 2 : 1 : 1 become 4 : 1 : 1.
    first_word = -(2 / 3 * math.log(2 / 3) + 1 / 3 * math.log(1 / 6))
    assert objective(policy, ONE_IMAGE)["entropy"].item() == pytest.approx(first_word / 2)
    words = objective.sampling.draw(policy.decoder, ONE_IMAGE.visual).tokens[0, :, 0]
    assert (words == 4).float().mean().item() == pytest.approx(2 / 3, abs=0.06)


class Matches(nn.Module):
    """Pays, at the end, 1 for each token that stands where the image's own caption has it."""

    BEST = torch.tensor([[4, 6, END, -1, -1], [5, 5, 4, END, -1]])

    def forward(self, batch, tokens):
        best = self.BEST[:, : tokens.shape[1]].repeat_interleave(len(tokens) // 2, dim=0)
        return (tokens == best).sum(dim=1, keepdim=True).float() * (tokens == END)


@pytest.mark.parametrize(
    "make",
    [
        lambda **common: A2C(critic=ValueNetwork(7, grid_dim=2, dim=32), **common),
        lambda **common: A2C(critic=ValueNetwork(7, grid_dim=2, dim=32), gae_lambda=1.0, center=True, **common),
        lambda **common: SelfCritical(baseline="mean", **common),
        lambda **common: SelfCritical(baseline="greedy", **common),
    ],
    ids=["td", "centred", "mean", "greedy"],
)
def test_the_known_best_policy_of_a_toy_task_is_reached(make):
    policy, objective = Policy(Table()), make(reward=Matches(), samples=32, max_length=4, entropy_weight=0.05)
    batch = ONE_IMAGE._replace(visual=Visual(torch.eye(2)[:, None], 1, 1))
    optimizer = torch.optim.Adam(
        [{"params": policy.parameters(), "lr": 0.03}, {"params": objective.parameters()}], 0.005
    )
    for _ in range(300):
        terms = objective(policy, batch)
        optimizer.zero_grad()
        sum(term for name, term in terms.items() if "loss" in name).backward()
        optimizer.step()
    assert BeamSearch(1, max_length=4)(policy.decoder, batch.visual).tokens[:, 0].equal(Matches.BEST.clamp(min=PAD))
    assert terms["reward"] > 3  # The best is 3.5.


@pytest.mark.parametrize("decoder", ["AttentionLSTM", "SemanticTransformer"])
def test_no_regions_give_no_nan_and_no_gradient_reaches_the_reward(decoder):
    regions = dict(type="PrecomputedRegions", path="unused", dim=32)
    model = build_model(
        dict(type="CaptionModel", dim=32, regions=regions, decoder=dict(type=decoder)), Words(list("abcde"))
    )
    visual = random_visual(2, grid=False, regions=True)
    visual.mask[0], visual.regions[0] = False, torch.nan
    reward = CosineReward(RewardNetwork(9, region_dim=32, dim=16))
    objective = A2C(reward, ValueNetwork(9, region_dim=32, dim=16), xe_weight=0.1).train()
    terms = objective(model, Batch(torch.arange(2), visual, None, *caption_rows([[[4]], [[5, 6]]])))
    sum(term for name, term in terms.items() if "loss" in name).backward()
    assert all(term.isfinite() for term in terms.values())
    assert all(p.grad.isfinite().all() for p in (*model.parameters(), *objective.critic.parameters()))
    assert all(p.grad is None for p in reward.parameters())
    assert (model.training, reward.network.training) == (True, False)


def test_the_cosine_is_paid_in_three_ways():
    network, batch = RewardNetwork(9, grid_dim=32, dim=16), ONE_IMAGE._replace(visual=random_visual(1))
    tokens = torch.tensor([[4, 5, 6, END], [4, END, PAD, PAD]])
    every, increase, end = (CosineReward(network, payment)(batch, tokens) for payment in ("every", "increase", "end"))
    whole = torch.stack([network(batch.visual, row[row != PAD][None])[0, -1] for row in tokens])
    assert_close(end, whole[:, None] * (tokens == END))
    assert_close(increase.sum(dim=1), whole)
    assert_close(increase.cumsum(dim=1) * (tokens != PAD), every)
    assert_close(every[0, 0], every[1, 0])
    both = WeightedSum([CosineReward(network, "end"), CosineReward(network, "every")], [2, -1])
    assert_close(both(batch, tokens), 2 * end - every)


def test_the_kl_term_is_the_divergence_from_a_frozen_copy_of_the_starting_policy():
    policy = Policy(Table())
    objective = SelfCritical(Fixed([[0.0, 0], [0, 0]]), samples=2, kl_weight=0.5, starting_model=policy)
    objective.sampling.draw = lambda *_: Hypotheses(torch.tensor([[[4, END], [6, END]]]), None)
    assert objective(policy, ONE_IMAGE)["kl"].item() == 0
    with torch.no_grad():
        policy.decoder.logits[0, 0, 4] = math.log(2)
    terms = objective(policy, ONE_IMAGE)
    # The first step's three words went from a third each to 1/2, 1/4 and 1/4. The second step is as it was.
    divergence = (math.log(3 / 2) + math.log(3 / 4)) / 2 / 2
    assert (terms["kl"].item(), terms["loss_kl"].item()) == pytest.approx((divergence, divergence / 2), rel=1e-4)
    terms["loss_kl"].backward()
    assert policy.decoder.logits.grad[0, 0, 4] > 0 > policy.decoder.logits.grad[0, 0, 5]
    assert objective.start.decoder.logits.grad is None


@pytest.mark.parametrize(("words", "given", "expected"), [(5, None, 20), (40, None, 50), (40, 16, 16)])
def test_samples_have_room_for_the_training_captions(words, given, expected):
    records = [Record(number, None, ("a " * words,)) for number in range(2)]
    spec = dict(type="SelfCritical", reward=dict(type="CiderReward"), max_length=given)
    assert LOSSES.build(spec, vocabulary=Words(["a"]), records=records).sampling.max_length == expected
