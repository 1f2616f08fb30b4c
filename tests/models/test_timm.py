import pytest
import safetensors.torch
import timm
import torch

from modcap.errors import ConfigError, DataError
from modcap.models.backbones.timm import Timm
from modcap.models.cpu import PackedWeights


@pytest.mark.parametrize(("name", "save"), [("w.pth", torch.save), ("w.safetensors", safetensors.torch.save_file)])
def test_weights_from_a_file_give_timms_own_features(tmp_path, name, save):
    source = timm.create_model("test_resnet").eval()
    save(source.state_dict(), tmp_path / name)
    backbone = Timm("test_resnet", weights=str(tmp_path / name)).eval()
    backbone.load_pretrained()
    pixels = torch.randint(256, (1, 3, 64, 96), dtype=torch.uint8)
    mean, std = (torch.tensor(source.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    visual = backbone(pixels)
    assert (visual.height, visual.width) == (2, 3)
    torch.testing.assert_close(visual.grid[0, 4], source.forward_features((pixels / 255 - mean) / std)[0, :, 1, 1])


def test_frozen_stages_keep_their_weights_and_statistics():
    backbone = Timm("test_resnet", None, frozen_stages=2).train()
    before = {name: value.clone() for name, value in backbone.network.state_dict().items()}
    backbone(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)).grid.sum().backward()
    torch.optim.SGD(backbone.parameters(), lr=1).step()
    after = backbone.network.state_dict()
    changed = {name.partition(".")[0] for name, value in before.items() if not value.equal(after[name])}
    assert changed == {"layer2", "layer3", "layer4"}
    with pytest.raises(ValueError, match="has 5 stages"):
        Timm("test_resnet", None, frozen_stages=6)


def test_a_weight_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"conv1.weight": Touch()}, tmp_path / "w.pth")
    with pytest.raises(DataError, match="plain weights"):
        Timm("test_resnet", weights=str(tmp_path / "w.pth")).load_pretrained()
    assert not (tmp_path / "ran").exists()


def test_an_undeclared_class_token_is_left_out_of_the_grid():
    backbone = Timm("cait_xxs24_224", None, 32, {"depth": 1})
    assert backbone(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).grid.shape == (1, 4, backbone.dim)


def test_a_model_that_gives_no_grid_is_named():
    with pytest.raises(ConfigError, match="crossvit_tiny_240 gives no grid"):
        Timm("crossvit_tiny_240", None, 240)(torch.zeros(1, 3, 240, 240, dtype=torch.uint8))


def with_random_norms(name):
    backbone = Timm(name, None).eval()
    for norm in backbone.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for value in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                value.data.uniform_(0.3, 0.9)
    return backbone


@pytest.mark.parametrize("name", ["test_resnet", "resnet18", "resnest14d", "skresnet18"])
@torch.no_grad()
def test_folded_norms_give_the_plain_features_and_follow_new_weights(name, monkeypatch):
    monkeypatch.setattr("modcap.models.backbones.timm._PIXELS_IN_CACHE", 2 * 32**2)
    backbone, pixels, calls = with_random_norms(name), torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8), []
    backbone.network.layer1[0].register_forward_hook(lambda block, *_: calls.append(block))
    packed = PackedWeights(backbone.parameters())
    for _ in range(2):
        with packed.in_use():
            folded = backbone(pixels).grid
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in calls[-1].children())
        assert calls[-1] is not backbone.network.layer1[0]
        torch.testing.assert_close(folded, backbone(pixels).grid, atol=1e-4, rtol=1e-4)
        backbone.load_state_dict(with_random_norms(name).state_dict())
