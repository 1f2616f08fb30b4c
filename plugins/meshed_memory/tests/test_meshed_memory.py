from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from modcap_meshed_memory import MemoryAttention, MemoryEncoder, MeshedAttention, MeshedDecoder
from torch.testing import assert_close

import modcap
from modcap.config.stages import resolve
from modcap.engine.plan import check
from modcap.models import Packing, all_features
from modcap.testing import check_decoder, check_encoder, random_visual


@pytest.mark.parametrize(("grid", "regions"), [(True, False), (False, True), (True, True)])
def test_contracts(grid, regions):
    check_encoder(dict(type="MemoryEncoder"), grid=grid, regions=regions)
    check_decoder(dict(type="MeshedDecoder", num_layers=2), grid=grid, regions=regions, earlier_layers=2)


def test_contracts_without_memory_or_mesh():
    check_encoder(dict(type="MemoryEncoder", memory_slots=0), regions=True)
    check_decoder(dict(type="MeshedDecoder", encoder_layers=1), regions=True)


def test_memory_slots_join_the_keys_and_values_unprojected():
    module, x = MemoryAttention(8, 1, slots=3), torch.randn(4, 8)
    own = module.attention
    keys, values = torch.cat([own.key(x[:2]), module.keys[0, 0]]), torch.cat([own.value(x[:2]), module.values[0, 0]])
    expected = own.out(F.scaled_dot_product_attention(own.query(x), keys, values))
    assert_close(module(x[None], torch.tensor([[True, True, False, False]]))[0], expected)


def test_the_mesh_is_a_gated_sum_over_encoder_layers():
    mesh, y, layers = MeshedAttention(8, 1, encoder_layers=3), torch.randn(4, 8), torch.randn(3, 5, 8)
    own, expected = mesh.attention, 0
    for gate, x in zip(mesh.gates, layers, strict=True):
        found = own.out(F.scaled_dot_product_attention(own.query(y), own.key(x), own.value(x)))
        expected = expected + torch.sigmoid(gate(torch.cat([y, found], dim=1))) * found
    assert_close(mesh(y, Packing(1, 4), [own.remember(x[None]) for x in layers], None, None), expected / 3**0.5)


def test_the_encoder_passes_on_its_layers_lowest_first():
    encoder = MemoryEncoder(8, grid_dim=8, region_dim=8, num_heads=2).eval()
    encoded = encoder(random_visual(3, 8, regions=True))
    (first, second), (last, mask) = encoded.earlier_layers, all_features(encoded)
    assert_close(encoder.layers[1](first, mask), second)
    assert_close(encoder.layers[2](second, mask), last)


def test_too_few_encoder_layers_are_named():
    with pytest.raises(modcap.ModcapError, match="encoder_layers=1"):
        MeshedDecoder(32, 12).start(random_visual())


def test_attention_is_spread_over_each_images_real_positions():
    visual = random_visual(3, regions=True)
    weights = MeshedDecoder(32, 12, encoder_layers=1).attention(visual, torch.ones(6, 4, dtype=torch.long))
    assert torch.equal(weights > 0, all_features(visual)[1].repeat_interleave(2, dim=0)[:, None].expand(-1, 4, -1))
    assert_close(weights.sum(dim=-1), torch.ones(6, 4))


def test_the_config_changes_only_the_encoder_and_the_decoder():
    pytest.importorskip("modcap_detr_regions")
    stage = resolve(Path(__file__).parents[1] / "configs/flickr8k_meshed_memory.py", {})
    check(stage)
    base, parts = resolve("a2c/flickr8k_xe", {}), {name: stage.config["model"][name] for name in ("encoder", "decoder")}
    assert stage.config == base.config | {"model": base.config["model"] | parts}


def test_a_model_with_it_trains_loads_and_captions(tiny, scenes, tmp_path):
    options = {"model.encoder": dict(type="MemoryEncoder"), "model.decoder": dict(type="MeshedDecoder", num_layers=1)}
    run = modcap.train(tiny, options=options | {"train_cfg.max_epochs": 1}, work_dir=tmp_path)
    (caption,) = modcap.Captioner.load(run.model).caption(scenes.test[0].image, attention=True)
    assert f'"{caption.text}"' in (tmp_path / "predictions.json").read_text()
