import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modcap.data.batches import caption_rows
from modcap.data.images.picture import Picture
from modcap.models.critics import RewardNetwork, SigLIPHeads
from modcap.objectives.rewards import SigLIPRankReward, SigLIPReward
from modcap.structures import Batch
from modcap.text.vocabulary import END
from modcap.text.words import Words

WORDS = Words(["red", "boat", "two", "planes"])
SAID = ["red boat", "planes", "two red planes", "boat"]
OWNERS = [4, 4, 1, 1]
TOKENS = caption_rows([[WORDS.encode(text) for text in SAID]])[0]
BATCH = Batch(torch.tensor([4, 1]), None, None, TOKENS, None)


@pytest.fixture
def embeddings(siglip, scenes):
    images = siglip.embed_images(Picture(record.image) for record in scenes.val)
    return images, siglip.embed_texts([f"A photo depicts {text}" for text in SAID])


def paid(reward):
    earned = reward(BATCH, TOKENS[:, 1:])
    assert not earned[TOKENS[:, 1:] != END].any()
    assert_close(reward.of_references(BATCH), earned, atol=1e-3, rtol=0)
    return earned.sum(dim=1)


def test_the_cosine_with_the_own_image_is_paid_at_the_end(embeddings, scenes):
    images, texts = embeddings
    assert_close(paid(SigLIPReward(WORDS, scenes.val)), (images[OWNERS] * texts).sum(dim=1), atol=1e-3, rtol=0)


def test_a_reward_in_bf16_is_near_that_in_fp32(siglip, scenes):
    exact, rough = (SigLIPReward(WORDS, scenes.val, precision=name)(BATCH, TOKENS[:, 1:]) for name in (None, "bf16"))
    assert 0 < (exact - rough).abs().max() < 0.02


def test_a_tuned_reward_maps_both_embeddings(embeddings, scenes):
    (images, texts), heads = embeddings, SigLIPHeads()
    for weights in heads.parameters():
        torch.nn.init.normal_(weights)
    reward = SigLIPReward(WORDS, scenes.val, network=heads)
    expected = F.cosine_similarity((images + images @ heads.image)[OWNERS], texts + texts @ heads.text)
    assert_close(paid(reward), expected, atol=2e-3, rtol=0)


def test_the_ranking_reward_sets_the_own_image_against_its_nearest(embeddings, scenes):
    (images, texts), expected = embeddings, []
    for own, text in zip(OWNERS, texts, strict=True):
        others = sorted(set(range(len(images))) - {own}, key=lambda other: -images[own] @ images[other])
        odds = (images[[own, *others[:2]]] @ text / 0.02).exp()
        expected.append(0.02 * (odds[0] / odds.sum()).log())
    reward = SigLIPRankReward(neighbours=2, temperature=0.02, vocabulary=WORDS, records=scenes.val)
    assert_close(paid(reward), torch.stack(expected), atol=5e-4, rtol=0)


def test_mistakes_are_named(siglip, scenes):
    with pytest.raises(ValueError, match="no tuned SigLIP"):
        SigLIPReward(WORDS, scenes.val, network=RewardNetwork(12, 32, dim=16))
    with pytest.raises(ValueError, match="not both"):
        SigLIPReward(WORDS, scenes.val, weights=siglip.weights, network=SigLIPHeads())
