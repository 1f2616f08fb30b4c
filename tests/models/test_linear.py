import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modcap.models.cpu import Linear, LinearWithGELU, PackedWeights

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr("modcap.models.cpu._VECTORS", "AVX512")


@pytest.mark.parametrize(
    ("vectors", "bf16", "packs"), [("AVX2", False, True), ("AVX2", True, False), ("DEFAULT", False, False)]
)
def test_weights_are_packed_only_where_the_processor_has_kernels_for_them(monkeypatch, vectors, bf16, packs):
    monkeypatch.setattr("modcap.models.cpu._VECTORS", vectors)
    layer, x = Linear(256, 300).requires_grad_(False), torch.randn(4, 256)
    packed = PackedWeights(layer.parameters())
    with packed.in_use(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert bool(packed._copies) == packs


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(3,), (128,), (131,), (5, 49)])
def test_values_and_gradients_are_those_of_torchs_own(rows, bias):
    layer, x = Linear(200, 300, bias), torch.randn(*rows, 400)[..., ::2].requires_grad_()
    inputs, gradient = [x, *layer.parameters()], torch.randn(300, *rows).movedim(0, -1)
    ours, plain = layer(x).relu_(), F.linear(x, layer.weight, layer.bias).relu_()
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(y, inputs, gradient) for y in (ours, plain)), atol=1e-4, rtol=1e-4)


def test_autocast_still_lowers_its_precision():
    layer, x = Linear(200, 300), torch.randn(5, 49, 200)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


BF16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
PRECISIONS = [False, pytest.param(True, marks=pytest.mark.skipif(not BF16, reason="needs a CPU with bf16"))]


@pytest.mark.parametrize("scale", [1, 100])
def test_gelu_by_a_sigmoid_is_the_tanh_form(monkeypatch, scale):
    monkeypatch.setattr("modcap.models.cpu._VECTORS", "AVX2")
    layer, x = LinearWithGELU(256, 300).requires_grad_(False), scale * torch.randn(5, 49, 256)
    with PackedWeights(layer.parameters()).in_use():
        found = layer(x)
    assert_close(found, F.gelu(F.linear(x, layer.weight, layer.bias), approximate="tanh"), atol=1e-5 * scale, rtol=1e-5)


@pytest.mark.parametrize("bf16", PRECISIONS)
@pytest.mark.parametrize("kind", [Linear, LinearWithGELU])
@pytest.mark.parametrize("rows", [(1,), (131,), (5, 49)])
def test_packed_weights_give_the_plain_values_and_input_gradients(rows, kind, bf16):
    layer, x = kind(256, 300).requires_grad_(False), torch.randn(*rows, 256, requires_grad=True)
    plain = F.linear(x, layer.weight, layer.bias)
    plain = F.gelu(plain, approximate="tanh") if kind is LinearWithGELU else plain
    packed, tolerance = PackedWeights(layer.parameters()), 0.05 if bf16 else 1e-4
    with packed.in_use(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        ours, without_gradient = layer(x), layer(x.detach())
    assert packed._copies
    gradient = torch.randn_like(plain)
    for found, expected in (
        (ours, plain),
        (without_gradient, plain),
        (torch.autograd.grad(ours, x, gradient)[0], torch.autograd.grad(plain, x, gradient)[0]),
    ):
        assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)


def test_packed_weights_follow_loading_and_copying_and_leave_training_alone():
    layer, other, x = Linear(256, 300), Linear(256, 300), torch.randn(4, 256)
    packed = PackedWeights(layer.parameters())
    with packed.in_use():
        layer(x).sum().backward()
        assert layer.weight.grad.any()
        with torch.no_grad():
            layer(x)
            layer.load_state_dict(other.state_dict())
            assert_close(layer(x), other(x))
    layer, packed = copy.deepcopy((layer, packed))
    assert layer.weight in packed


def test_a_torch_without_the_private_calls_uses_its_own_layers():
    code = """
import torch
torch.ops.mkldnn = object()
from modcap.models import cpu
layer, x = cpu.Linear(512, 512), torch.randn(64, 512)
with cpu.PackedWeights(layer.parameters()).in_use(), torch.no_grad():
    assert not cpu.packs_weights(x)
    assert torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
