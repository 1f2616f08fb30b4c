from pathlib import Path

import pytest

from modcap import Captioner, ModcapError
from modcap.config.stages import resolve
from modcap.data.images.picture import Picture
from modcap.downloads import fetch_all
from modcap.registry import BACKBONES
from modcap.testing import check_backbone

SMALL = dict(backbone="test_resnet", d_model=32, encoder_layers=1, decoder_layers=1, num_queries=6, num_labels=3)
SPEC = dict(type="DetrRegions", weights=None, image_size=64, max_regions=6, architecture=SMALL)


def test_contract():
    check_backbone(SPEC | dict(max_regions=1))


@pytest.mark.parametrize(
    "architecture",
    [
        dict(attn_implementation="someone/kernel"),
        dict(backbone="hf-hub:someone/model"),
        dict(backbone="model", use_timm_backbone=False),
        dict(backbone_kwargs=dict(checkpoint_path="a.pth")),
        dict(backbone_config=dict(model_type="resnet", auto_map=dict(AutoModel="a.B"))),
    ],
)
def test_a_stored_config_cannot_fetch_code(architecture):
    with pytest.raises(ValueError, match="could fetch code"):
        BACKBONES.get("DetrRegions").check_stored(SPEC | dict(architecture=SMALL | architecture))


def test_a_stored_config_may_choose_its_backbones_stages():
    own = dict(backbone_kwargs=dict(out_indices=[4]), backbone_config=dict(model_type="resnet", stage_names=["stem"]))
    assert BACKBONES.get("DetrRegions").check_stored(SPEC | dict(architecture=SMALL | own)) is None


def test_weights_that_fit_but_compute_otherwise_are_refused(tmp_path):
    other = SMALL | dict(activation_function="gelu")
    BACKBONES.build(SPEC | dict(architecture=other)).detr.save_pretrained(tmp_path)
    with pytest.raises(ModcapError, match="activation_function='gelu'"):
        BACKBONES.build(SPEC | dict(weights=str(tmp_path))).load_pretrained()


def test_classes_have_cocos_names_or_the_architectures_own():
    def names(**architecture):
        return BACKBONES.build(SPEC | dict(architecture=SMALL | architecture)).class_names

    assert [names(num_labels=91)[number] for number in (1, 23, 90)] == ["person", "bear", "toothbrush"]
    assert names(id2label={"0": "boat", "1": "car", "2": "tank"}) == ["boat", "car", "tank"]
    assert names() == ()


def test_the_config_has_regions_alone():
    model = resolve(str(Path(__file__).parents[1] / "configs" / "flickr8k_regions.py"), {}).config["model"]
    assert (model["backbone"], model["regions"]["type"]) == (None, "DetrRegions")


def test_a_model_with_it_saves_loads_and_captions(cli, tiny, scenes, tmp_path):
    cli("train", tiny, "--work-dir", tmp_path, "--cfg-options", f"model.regions={SPEC}")
    (caption,) = Captioner.load(tmp_path / "model").caption(scenes.test[0].image)
    assert f'"{caption.text}"' in (tmp_path / "predictions.json").read_text()


def test_the_published_weights_find_a_bear(real_data):
    backbone = BACKBONES.build(dict(type="DetrRegions", image_size=320, min_score=0.9)).eval()
    try:
        fetch_all(backbone.downloads())
    except ModcapError:
        pytest.skip("needs facebook/detr-resnet-50")
    backbone.load_pretrained()
    found = backbone(backbone.read(Picture(real_data / "coco_sample/images/000000000285.jpg"))[None])
    assert found.labels[found.mask].tolist() == [23]
    assert found.boxes[0, 0].tolist() == pytest.approx([0, 0.1, 1, 1], abs=0.06)
