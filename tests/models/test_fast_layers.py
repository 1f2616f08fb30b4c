import copy

import pytest
import torch
from torch.testing import assert_close

from modcap.models import cpu
from modcap.models.cpu import LinearWithGELU, PackedWeights

transformers = pytest.importorskip("transformers")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")
@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
@torch.no_grad()
def test_a_tower_gives_the_same_tokens_with_our_kernels(monkeypatch, vectors):
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.SiglipVisionConfig(**sizes, image_size=48, patch_size=2)
    plain, pixels = transformers.SiglipVisionModel(config).eval(), torch.randn(2, 3, 48, 48)
    fast = copy.deepcopy(plain)
    cpu.use_fast_linear_layers(fast)
    monkeypatch.setattr("modcap.models.cpu._VECTORS", vectors)
    with PackedWeights(fast.parameters()).in_use():
        found = fast(pixels).last_hidden_state
    assert_close(found, plain(pixels).last_hidden_state, atol=1e-4, rtol=1e-4)
    assert any(isinstance(module, LinearWithGELU) for module in fast.modules())
    assert fast.state_dict().keys() == plain.state_dict().keys()
