import copy

import pytest
import torch
from torch.testing import assert_close

from modcap.models import cpu
from modcap.models.cpu import LinearWithGELU, PackedWeights, product
from modcap.models.vlm.token_merging import MergingLayers

transformers = pytest.importorskip("transformers")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")
@pytest.mark.parametrize("merging", [False, True])
@torch.no_grad()
def test_a_tower_gives_the_same_tokens_with_our_kernels(monkeypatch, merging):
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.SiglipVisionConfig(**sizes, image_size=48, patch_size=2)
    plain, pixels, heads = transformers.SiglipVisionModel(config).eval(), torch.randn(2, 3, 48, 48), []
    if merging:
        plain.encoder = MergingLayers(plain.encoder.layers, 0.1)
    fast = copy.deepcopy(plain)
    cpu.use_fast_linear_layers(fast)
    cpu.use_fast_attention(fast)
    monkeypatch.setattr("modcap.models.cpu._VECTORS", "AVX512")
    monkeypatch.setattr("modcap.models.cpu._MATRIX_UNITS", False)
    monkeypatch.setattr(cpu, "product", lambda x, *given: heads.append(x.shape[-1]) or product(x, *given))
    with PackedWeights(fast.parameters()).in_use():
        found = torch.cat([fast(own).last_hidden_state for own in pixels.split(1 if merging else 2)])
    assert_close(found, plain(pixels).last_hidden_state, atol=1e-4, rtol=1e-4)
    assert heads.count(64) == 2 * 2 * 4  # A product of queries, in each layer, for each image and head.
    assert any(isinstance(module, LinearWithGELU) for module in fast.modules())
    assert fast.state_dict().keys() == plain.state_dict().keys()
