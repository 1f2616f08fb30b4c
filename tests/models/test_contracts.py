"""Every registered part keeps its contract, and the checks notice a part that does not."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from modcap import testing
from modcap.errors import ConfigError
from modcap.models import Decoder
from modcap.models.critics import RewardNetwork, ValueNetwork
from modcap.models.decoders.base import all_features
from modcap.registry import DECODERS, ENCODER_BLOCKS, ENCODERS, LOSSES, REWARDS, SEARCHES
from modcap.utils.plugins import origin

CIDER, COSINE = dict(type="CiderReward"), dict(type="CosineReward", network=RewardNetwork(12, 32, dim=16))
ARGUMENTS = {
    "Parallel": dict(branches=[dict(type="PMSA"), dict(type="CMSA"), dict(type="Vanilla")]),
    "A2C": dict(reward=COSINE, critic=ValueNetwork(12, 32, dim=16)),
    "SelfCritical": dict(reward=CIDER, kl_weight=0.1),
    "CosineReward": dict(network=COSINE["network"]),
    "WeightedSum": dict(rewards=[CIDER, COSINE], weights=[1, 2]),
}


def own(registry):
    # test_language_model.py checks that one with each family of weights.
    names = [name for name, part in registry.parts().items() if origin(part) == "modcap" and name != "LanguageModel"]
    return pytest.mark.parametrize("spec", [dict(type=name, **ARGUMENTS.get(name, {})) for name in names], ids=names)


@own(ENCODER_BLOCKS)
def test_encoder_block(spec):
    testing.check_encoder_block(spec)


@own(DECODERS)
@pytest.mark.parametrize(("grid", "regions"), [(True, False), (False, True), (True, True)])
def test_decoder(spec, grid, regions):
    testing.check_decoder(spec, grid=grid, regions=regions)


@own(ENCODERS)
@pytest.mark.parametrize(("grid", "regions"), [(True, False), (False, True), (True, True)])
def test_encoder(spec, grid, regions):
    needs_grid = spec["type"] == "StandardizedEncoder" and not grid
    with pytest.raises(ConfigError, match="no grid backbone") if needs_grid else nullcontext():
        testing.check_encoder(spec, grid=grid, regions=regions)


@own(LOSSES)
def test_loss(spec):
    testing.check_loss(spec)


@own(REWARDS)
def test_reward(spec, request):
    if spec["type"].startswith("SigLIP"):
        request.getfixturevalue("siglip")
    testing.check_reward(spec)


@own(SEARCHES)
def test_search(spec, request):
    if spec["type"] == "Rerank":
        request.getfixturevalue("siglip")
    testing.check_search(spec)


@pytest.mark.parametrize(
    ("name", "size"),
    [("test_resnet", 64), ("test_vit", 64), ("test_convnext", 96), ("swin_tiny_patch4_window7_224", 224)],
)
def test_timm_backbone_of_any_family(name, size):
    testing.check_backbone(dict(type="Timm", name=name, image_size=size))


class ForwardOnly(Decoder):
    def __init__(self, dim, vocab_size, fault=None):
        super().__init__()
        self.embedding, self.out, self.fault = nn.Embedding(vocab_size, dim), nn.Linear(dim, vocab_size), fault
        self.offset = torch.randn(dim) if fault == "unsaved" else 0

    def forward(self, visual, tokens):
        image, words = all_features(visual)[0].mean(1), self.embedding(tokens)
        times = len(tokens) // len(image)
        image = image.repeat(times, 1) if self.fault == "rows" else image.repeat_interleave(times, 0)
        words = words + words.mean(1, keepdim=True) if self.fault == "future" else words.cumsum(1)
        return self.out(words + image[:, None] + self.offset)


@pytest.fixture
def forward_only(monkeypatch):
    monkeypatch.setitem(DECODERS.parts(), "ForwardOnly", ForwardOnly)


def test_a_decoder_needs_only_forward(forward_only):
    testing.check_decoder(dict(type="ForwardOnly"))


@pytest.mark.parametrize(
    ("fault", "message"), [("future", "later words"), ("rows", "second of three"), ("unsaved", "saved and loaded")]
)
def test_checks_name_the_broken_promise(forward_only, fault, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_decoder(dict(type="ForwardOnly", fault=fault))


def test_checks_notice_an_ignored_mask(forward_only):
    with pytest.raises(AssertionError, match="mask hides"):
        testing.check_decoder(dict(type="ForwardOnly"), regions=True)


class Calls(nn.Module):
    def __init__(self, function, dim=None):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("registry", "function", "message"),
    [
        (ENCODERS, lambda visual: visual, "positions, 32"),
        (ENCODERS, lambda visual: visual._replace(grid=visual.grid[..., :32].cumsum(0)), "rest of its batch"),
        (LOSSES, lambda model, batch: {"xe": model(batch.visual, batch.tokens).mean()}, "in its name"),
        (LOSSES, lambda model, batch: {"loss": model.eval()(batch.visual, batch.tokens).mean()}, "training mode"),
        (LOSSES, lambda model, batch: {"loss": 0 * model(batch.visual, batch.tokens).mean()}, "no gradient reaches"),
        (REWARDS, lambda batch, tokens: torch.ones(len(tokens)), "like the tokens"),
        (REWARDS, lambda batch, tokens: torch.ones(tokens.shape), "padding must earn nothing"),
        (REWARDS, lambda batch, tokens: 1.0 * tokens * batch.indices.repeat(2)[:, None], "second image"),
    ],
)
def test_checks_of_encoders_losses_and_rewards_name_the_broken_promise(monkeypatch, registry, function, message):
    monkeypatch.setitem(registry.parts(), "Calls", Calls)
    check = {ENCODERS: testing.check_encoder, LOSSES: testing.check_loss, REWARDS: testing.check_reward}[registry]
    with pytest.raises(AssertionError, match=message):
        check(dict(type="Calls", function=function))


def test_a_search_that_ignores_the_generator_fails_its_check(monkeypatch):
    class Hot(SEARCHES.get("Sampling")):
        def __init__(self):
            super().__init__(temperature=2.0)

    monkeypatch.setitem(SEARCHES.parts(), "Hot", Hot)
    with pytest.raises(AssertionError, match="generator"):
        testing.check_search({"type": "Hot"})
