"""Frozen networks in int8, against the same networks in torch."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modcap
from modcap import Captioner, ModcapError
from modcap.data.batches import caption_rows
from modcap.inference.backends import loading
from modcap.models.backbones.hugging_face import HuggingFace
from modcap.models.onnx.exporter import Trace
from modcap.models.onnx.runtime import int8_graphs
from modcap.models.siglip import ImageText
from modcap.models.vlm.hub_model import HubModel
from modcap.utils.devices import Compute

pytest.importorskip("onnxruntime")

CPU = torch.device("cpu")
PICTURES = list(np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@torch.no_grad()
def test_a_huge_channel_or_row_costs_the_others_little_and_nothing_overflows():
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(1, 8, 256)
    layer.weight[:, 7] /= 100
    x[..., 7] = 100  # Unrotated, this channel would make the error a third.
    x[0, 1] *= 1e4
    x[0, 2] = 0
    layer.weight[0], x[0, 3] = 0, 0
    layer.weight[0, ::32], x[0, 3, ::32] = 1, 1  # Rotated, every integer of both is the largest.
    trace = Trace(layer, {"x": x}, ["y"], {"x": {1: "rows"}}, None)
    graph = int8_graphs("Layer", {"layer": trace}, "a test")["layer"]
    (found,) = graph(x)
    assert max(error(found[0, row, 1:], layer(x)[0, row, 1:]) for row in (0, 1, 4)) < 0.15
    assert not found[0, 2].any()
    assert found[0, 3, 0] == pytest.approx(8, rel=1e-4)
    assert torch.equal(graph(x[:, 4:5])[0], found[:, 4:5])
    assert copy.deepcopy(graph) is graph


def test_a_graph_is_made_once_for_all_who_wait_and_again_when_it_is_damaged(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MODCAP_CACHE", str(tmp_path))
    x, loads = torch.randn(1, 2, 64), []
    trace = Trace(nn.Linear(64, 64), {"x": x}, ["y"], {}, None)

    def open_graph(_=None):
        return int8_graphs("Layer", {"layer": trace}, "a test", lambda: loads.append(1))["layer"]

    with ThreadPoolExecutor(2) as pool:
        (expected,), _ = (graph(x) for graph in pool.map(open_graph, range(2)))
    assert len(loads) == 1
    file = open_graph().file
    for damaged in (file, file.with_name("layer.onnx.data")):
        half = damaged.read_bytes()[: damaged.stat().st_size // 2]
        damaged.unlink()
        damaged.write_bytes(half)
        capfd.readouterr()
        assert torch.equal(open_graph()(x)[0], expected)
        said = capfd.readouterr()
        assert "are damaged" in said.err
        assert "onnxruntime" not in (said.out + said.err).lower()
    assert len(loads) == 3


@pytest.fixture(scope="module")
def general(published):
    """Loads a tiny `general`, whose tower sees 24 of its 32 pixels in int8."""
    tiny = {
        "weights": str(published("idefics3")),
        "search.max_length": 6,
        "search.min_length": 4,
        "model.backbone.int8_image_size": 24,
    }

    def load(precision=None, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(loading.SHORT_NAMES, "general", loading.ShortName("Tiny.", tiny | options))
            return Captioner.load("general", device="cpu", precision=precision)

    return load


@torch.no_grad()
def test_the_graphs_compute_what_torch_does(general):
    fast, exact = general().backend.model, general("fp32").backend.model
    assert (fast.backbone.image_size, exact.backbone.image_size) == (24, 32)
    pixels = torch.randint(256, (2, 3, 24, 24), dtype=torch.uint8)
    visual = exact.backbone(pixels)
    assert visual.grid.shape == (2, 4, 32)
    assert 0 < error(fast.backbone(pixels).grid, visual.grid) < 0.1

    tokens, _ = caption_rows([[[9, 10, 11], [12, 13, 14]], [[20, 21, 22], [23, 24, 25]]])
    logits = fast.decoder(visual, tokens)
    assert 0 < error(logits[..., 10:], exact.decoder(visual, tokens)[..., 10:]) < 0.15
    assert error(fast.decoder.attention(visual, tokens), exact.decoder.attention(visual, tokens)) < 0.15
    state = fast.decoder.start(visual).repeat(2)
    for position in range(3):
        stepped, state = fast.decoder.step(state, tokens[:, position])
        assert error(stepped[:, 10:], logits[:, position, 10:]) < 0.02


def test_a_caption_does_not_depend_on_its_batch(general):
    together, alone = (general().caption(PICTURES, batch_size=size) for size in (5, 1))
    assert len({caption.text for caption in together}) > 1
    assert [(c.text, c.confidence) for c in together] == [(c.text, c.confidence) for c in alone]


def test_cached_graphs_need_no_weights_and_can_be_cleaned(general, monkeypatch):
    said = general().caption(PICTURES)
    monkeypatch.setattr(HubModel, "load", None)
    assert general().caption(PICTURES) == said
    assert modcap.cache().unneeded["graphs"] > 0


def test_precision_and_prompt_are_in_the_identity(general, trained):
    models = [general(), general("fp32"), general("bf16"), general(**{"model.decoder.prompt": "Describe it"})]
    models += [Captioner.load(trained, precision=precision) for precision in (None, "bf16")]
    assert len({model.identity() for model in models}) == len(models)
    assert general("int8").identity() == models[0].identity()


def test_other_weights_or_another_size_get_other_graphs(general, published, tmp_path, monkeypatch):
    general()
    changed = shutil.copytree(published("idefics3"), tmp_path / "weights")
    content = (changed / "model.safetensors").read_bytes()
    (changed / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    monkeypatch.setattr(Trace, "to_onnx", lambda trace: 1 / 0)
    for options in ({"weights": str(changed)}, {"model.backbone.int8_image_size": 16}):
        with pytest.raises(ZeroDivisionError):
            general(**options)


def test_a_run_in_int8_captions_new_files_as_it_did_stored_ones(published, tiny, tmp_path):
    backbone = {"type": "HuggingFace", "weights": str(published("siglip")), "image_size": 32}
    options = {"model.backbone": backbone, "init_from": {}, "train_cfg.max_epochs": 1, "metrics": ["CIDEr"]}
    run = modcap.train(tiny, options=options, precision="int8", work_dir=tmp_path, device="cpu")
    model = Captioner.load(run.model, device="cpu").backend.model
    assert model.backbone.graphs
    exact, pixels = HuggingFace(backbone["weights"], 32), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    exact.load_pretrained()
    with torch.no_grad():
        assert 0 < error(model.backbone(pixels).grid, exact(pixels).grid) < 0.05


def test_siglips_texts_are_near_those_in_fp32(published):
    texts = ["two red boats", "a plane", "the sea"]
    fast, exact = (ImageText(str(published("siglip")), Compute(CPU, precision)) for precision in ("int8", "fp32"))
    found = fast.embed_texts(texts)
    assert 0.99 < F.cosine_similarity(found, exact.embed_texts(texts)).min() < 1
    assert torch.equal(fast.embed_texts(texts[1:2]), found[1:2])


def test_a_model_with_nothing_to_convert_says_so(cli, trained, scenes):
    said = cli("caption", trained, scenes.test[0].image, "--precision", "int8")
    assert "so it runs in fp32" in said.err
    assert said.out == cli("caption", trained, scenes.test[0].image).out


def test_int8_is_for_cpus():
    assert [Compute(torch.device(name), "auto").precision for name in ("cpu", "cuda")] == ["int8", "fp32"]
    with pytest.raises(ModcapError, match="--device cpu"):
        Compute(torch.device("cuda"), "int8")
