from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from modcap_aoa import AoA, AoADecoder
from torch.testing import assert_close

import modcap
from modcap.config.stages import resolve
from modcap.engine.plan import check
from modcap.models import all_features
from modcap.testing import check_decoder, check_encoder, random_visual


@pytest.mark.parametrize(("grid", "regions"), [(True, False), (False, True), (True, True)])
def test_contracts(grid, regions):
    check_encoder(dict(type="AoAEncoder", num_layers=2), grid=grid, regions=regions)
    check_decoder(dict(type="AoADecoder"), grid=grid, regions=regions)


def by_hand(aoa, query, features):
    """The module's equations for one query, a head at a time."""
    q, k, v = aoa.query(query), aoa.key(features), aoa.value(features)
    heads = zip(q[None].chunk(2, dim=1), k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
    both = torch.cat([q, *(F.scaled_dot_product_attention(*head)[0] for head in heads)])
    return torch.sigmoid(aoa.gate(both)) * aoa.information(both)


def test_aoa_gates_an_information_vector():
    aoa, queries, features = AoA(8, 2, 0.0), torch.randn(1, 3, 8), torch.randn(1, 5, 8)
    result, _ = aoa(queries, aoa.remember(features), torch.tensor([[True, True, True, True, False]]))
    assert_close(result[0], torch.stack([by_hand(aoa, query, features[0, :4]) for query in queries[0]]))


def test_the_decoder_feeds_its_context_back_with_the_mean_feature():
    decoder, visual = AoADecoder(8, 12, num_heads=2).eval(), random_visual(1, 8)
    tokens, features = torch.tensor([[1, 5, 7]]), visual.grid[0]
    context, memory, expected = torch.zeros(8), None, []
    for token in tokens[0]:
        memory = decoder.lstm(torch.cat([decoder.embedding(token), features.mean(dim=0) + context]), memory)
        context = by_hand(decoder.aoa, decoder.norm(memory[0]), features)
        expected.append(decoder.classifier(context))
    assert_close(decoder(visual, tokens)[0], torch.stack(expected))


def test_attention_is_spread_over_each_images_real_positions():
    visual = random_visual(3, 8, regions=True)
    weights = AoADecoder(8, 12, num_heads=2).attention(visual, torch.ones(6, 4, dtype=torch.long))
    assert torch.equal(weights > 0, all_features(visual)[1].repeat_interleave(2, dim=0)[:, None].expand(-1, 4, -1))
    assert_close(weights.sum(dim=-1), torch.ones(6, 4))


def test_the_config_changes_only_the_encoder_with_its_rate_and_the_decoder():
    pytest.importorskip("modcap_detr_regions")
    stage, base = resolve(Path(__file__).parents[1] / "configs/flickr8k_aoa.py", {}), resolve("a2c/flickr8k_xe", {})
    check(stage)
    parts = {name: stage.config["model"][name] for name in ("encoder", "decoder")}
    rates = stage.config["optim_wrapper"].pop("paramwise_cfg")
    assert rates == {"custom_keys": {"encoder.layers": {"lr_mult": 0.1}}}
    assert stage.config == base.config | {"model": base.config["model"] | parts}


def test_a_model_with_it_trains_loads_and_captions(tiny, scenes, tmp_path):
    options = {"model.encoder": dict(type="AoAEncoder", num_layers=1), "model.decoder": dict(type="AoADecoder")}
    run = modcap.train(tiny, options=options | {"train_cfg.max_epochs": 1}, work_dir=tmp_path)
    (caption,) = modcap.Captioner.load(run.model).caption(scenes.test[0].image, attention=True)
    assert f'"{caption.text}"' in (tmp_path / "predictions.json").read_text()
