from pathlib import Path

import torch

from modcap import Captioner
from modcap.config.stages import resolve
from modcap.registry import BACKBONES
from modcap.testing import check_backbone

SPEC = dict(type="MultiScale", name="resnet18", image_size=64)


def test_contract():
    check_backbone(SPEC)


def test_the_grid_is_finer_and_has_three_stages():
    visual = BACKBONES.build(SPEC)(torch.zeros(2, 3, 64, 96, dtype=torch.uint8))
    assert (visual.height, visual.width, visual.grid.shape[2]) == (4, 6, 128 + 256 + 512)


def test_the_config_tunes_it_on_scenes():
    stage = resolve(str(Path(__file__).parents[1] / "configs" / "ucm.py"), {})
    assert stage.needs[0].config["model"]["backbone"]["type"] == "MultiScale"


def test_a_model_with_it_saves_loads_and_captions(cli, tiny, scenes, tmp_path):
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", "model.backbone.type=MultiScale")
    (caption,) = Captioner.load(tmp_path / "model").caption(scenes.test[0].image)
    assert f'"{caption.text}"' in (tmp_path / "predictions.json").read_text()
