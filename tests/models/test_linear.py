import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modcap.models.linear import Linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr("modcap.models.linear._SLOW_MKL", True)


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
