import pytest
import torch

from modcap import ModcapError, testing
from modcap.registry import BACKBONES

RESNET = dict(type="Timm", name="test_resnet", weights=None, image_size=64)


def test_it_keeps_the_contract_and_gives_each_backbones_channels():
    spec = dict(type="Joined", backbones=[RESNET, RESNET | {"name": "test_convnext"}])
    testing.check_backbone(spec)
    joined, pixels = BACKBONES.build(spec).eval(), torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    for part, grid in zip(
        joined.backbones, joined(pixels).grid.split([p.dim for p in joined.backbones], 2), strict=True
    ):
        assert torch.equal(grid, part(pixels).grid)
    assert all("weights" not in part for part in joined.portable_spec()["backbones"])


def test_backbones_of_other_sizes_are_refused():
    with pytest.raises(ModcapError, match="one image_size"):
        BACKBONES.build(dict(type="Joined", backbones=[RESNET, RESNET | {"image_size": 32}]))
    joined = BACKBONES.build(dict(type="Joined", backbones=[RESNET, RESNET | {"name": "test_vit"}]))
    with pytest.raises(ModcapError, match="grids of one size"):
        joined(torch.zeros(2, 3, 64, 64, dtype=torch.uint8))
