import json

import pytest
import torch

from modcap import testing
from modcap.errors import DataError
from modcap.models.backbones.hugging_face import HuggingFace

transformers = pytest.importorskip("transformers")

SHAPE = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=32)


@pytest.mark.parametrize("family", ["dinov2", "vit", "siglip"])
def test_contract(family):
    architecture = dict(model_type=family, **SHAPE)
    testing.check_backbone(dict(type="HuggingFace", weights=None, image_size=48, grid=3, architecture=architecture))


@pytest.mark.parametrize(("part", "kind"), [("HuggingFace", "siglip"), ("VisionTower", "idefics3")])
def test_the_contract_is_checked_on_no_unset_weights(published, request, part, kind):
    torch.use_deterministic_algorithms(True)  # Unset memory then holds NaN.
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    sizes = {"image_size": 32} if part == "HuggingFace" else {}
    testing.check_backbone(dict(type=part, weights=str(published(kind)), **sizes))


@pytest.mark.parametrize("family", ["dinov2", "vit"])
def test_a_saved_model_gives_its_own_features(tmp_path, family):
    source = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SHAPE)).eval()
    source.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.2] * 3, "image_std": [0.4] * 3}))
    backbone = HuggingFace(str(tmp_path), image_size=32, grid=2).eval()
    backbone.load_pretrained()
    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    tokens = source((pixels / 255 - 0.2) / 0.4).last_hidden_state[0]
    top_right = tokens[1:].view(4, 4, -1)[:2, 2:].mean(dim=(0, 1))
    torch.testing.assert_close(backbone(pixels).grid[0, 1], torch.cat([top_right, tokens[0]]))


def test_siglips_image_tower_is_taken_from_the_whole_model(tmp_path):
    text = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    source = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=SHAPE)).eval()
    source.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    backbone = HuggingFace(str(tmp_path), image_size=32).eval()
    backbone.load_pretrained()
    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    output = source.vision_model(pixels / 127.5 - 1)
    expected = torch.cat([output.last_hidden_state[0, 5], output.pooler_output[0]])
    torch.testing.assert_close(backbone(pixels).grid[0, 5], expected)


def test_keys_that_would_fetch_code_are_dropped():
    architecture = dict(model_type="dinov2", attn_implementation="someone/kernel", auto_map={"AutoModel": "a.B"})
    backbone = HuggingFace(None, 32, architecture=architecture | SHAPE)
    assert backbone.network.config._attn_implementation == "sdpa"
    assert "auto_map" not in backbone.network.config.to_dict()


def test_weights_that_a_file_lacks_are_not_left_random(tmp_path):
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model("dinov2", **SHAPE)).save_pretrained(tmp_path)
    deeper = HuggingFace(str(tmp_path), 32, architecture=SHAPE | dict(model_type="dinov2", num_hidden_layers=2))
    with pytest.raises(DataError, match="lacks weights"):
        deeper.load_pretrained()


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="dinov2 or vit, not bert"):
        HuggingFace(None, architecture=dict(model_type="bert"))
    with pytest.raises(ValueError, match="4 patches a side"):
        HuggingFace(None, 32, grid=5, architecture=dict(model_type="dinov2", **SHAPE))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(DataError, match="preprocessor_config"):
        HuggingFace(str(tmp_path))
