import copy

import pytest
import torch
from torch.testing import assert_close

import modcap
from modcap.models.vlm.token_merging import MergingLayers, group_alike
from modcap.models.vlm.vision_tower import VisionTower

transformers = pytest.importorskip("transformers")


@pytest.fixture
def layers():
    torch.manual_seed(0)
    config = transformers.SiglipVisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=4
    )
    return transformers.SiglipVisionModel(config).eval().encoder


def test_the_closest_pairs_are_joined_in_each_image():
    north, east, west, near_east = [0.0, 1.0], [1.0, 0.0], [-1.0, 0.0], [5.0, 1.0]
    keys = torch.tensor([[north, west, near_east, east], [near_east, east, north, west]])
    assert group_alike(keys, 3).tolist() == [[0, 1, 2, 2], [0, 0, 1, 2]]


@torch.no_grad()
def test_merging_equal_patches_changes_nothing_and_halves_the_work(layers):
    kinds = torch.tensor([0] * 40 + [1] * 16 + [2] * 8)
    patches, lengths = torch.randn(2, 3, 32)[:, kinds], []
    merging = MergingLayers(copy.deepcopy(layers.layers), 0.5)
    merging.layers[-1].mlp.register_forward_hook(lambda module, given, result: lengths.append(result.shape[1]))
    assert_close(merging(patches).last_hidden_state, layers(patches).last_hidden_state, atol=1e-4, rtol=1e-4)
    assert lengths == [32]
    assert merging.state_dict().keys() == layers.state_dict().keys()


@torch.no_grad()
def test_an_image_does_not_depend_on_its_batch(layers):
    merging, patches = MergingLayers(layers.layers, 0.75), torch.randn(3, 49, 32)
    alone = torch.cat([merging(own).last_hidden_state for own in patches.split(1)])
    assert_close(merging(patches).last_hidden_state, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "share", "message"),
    [("idefics3", 50, "from 0 to 0.75"), ("idefics3", -0.1, "from 0 to 0.75"), ("llava", 0.5, "cannot merge")],
)
def test_what_cannot_be_merged_is_refused(published, family, share, message):
    with pytest.raises(ValueError, match=message):
        VisionTower(str(published(family)), merged_share=share)


def test_a_tuned_model_keeps_its_merging(published, tmp_path):
    pytest.importorskip("peft")
    options = {"dataset": {"type": "GeneratedScenes", "num_images": 20, "size": 32}, "metrics": ["CIDEr"]}
    options |= {"train_cfg.max_epochs": 1, "search.max_length": 4, "weights": published("idefics3")}
    run = modcap.train("vlm/custom", options=options | {"model.backbone.merged_share": 0.5}, work_dir=tmp_path)
    (tower,) = modcap.Captioner.load(run.model).backend.model.backbones()
    assert tower.network["tower"].encoder.share == 0.5
