from pathlib import Path

import torch

from modcap.config.stages import resolve
from modcap.models.folder import build_model
from modcap.registry import ENCODER_BLOCKS
from modcap.testing import check_encoder_block
from modcap.text.words import Words


def test_contract():
    check_encoder_block(dict(type="LocalMixer"))


def test_a_position_reaches_its_neighbours_only():
    block, x = ENCODER_BLOCKS.build(dict(type="LocalMixer"), dim=4), torch.randn(1, 12, 4)
    changed = x.clone()
    changed[0, 0] += 1
    moved = (block(x, 3, 4) != block(changed, 3, 4)).any(dim=-1)[0]
    assert moved.nonzero().flatten().tolist() == [0, 1, 4, 5]


def test_the_config_puts_it_beside_pmsa():
    stage = resolve(str(Path(__file__).parents[1] / "configs" / "demo.py"), {})
    block = build_model(stage.config["model"], Words(["a"])).encoder.layers[0].block
    assert [type(branch).__name__ for branch in block.branches] == ["PMSA", "LocalMixer"]
