"""These layers are fast on CPUs, and this is the one place that chooses a matrix library.

Only this module calls what torch keeps private. With a torch that lacks any of that, the layers are torch's own.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

_ONEDNN_DTYPES = {"AVX2": [torch.float32], "AVX512": [torch.float32, torch.bfloat16]}
_LEAST_PRODUCTS = 2**22  # Below this many multiplications, oneDNN's set-up costs more than it saves.
_LEAST_PACKED = 2**16  # The same holds for a packed matrix with fewer weights than this.


def _has_private_calls() -> bool:
    operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    return operators and hasattr(Tensor, "_version")


_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _has_private_calls()
_VECTORS = torch.backends.cpu.get_cpu_capability() if _HAS_ONEDNN else ""


def packs_weights(x: Tensor) -> bool:
    """Tell whether oneDNN can multiply ``x`` by packed weights. ``torch.backends.mkldnn.enabled`` turns that off.

    MKL, which torch's own products go to, lays its weights out again for each. With few rows, that is most of its time.
    """
    is_enabled = torch.backends.mkldnn.enabled and not torch.compiler.is_compiling()  # ONNX has no oneDNN calls.
    return x.is_cpu and bool(is_enabled) and _compute_dtype(x) in _ONEDNN_DTYPES.get(_VECTORS, [])


def _uses_onednn(x: Tensor) -> bool:
    """Tell whether oneDNN is the faster even without packed weights.

    MKL leaves AVX-512 unused on some processors, and then reaches less than half the rate. With AVX2 alone, it leads.
    """
    return _VECTORS == "AVX512" and packs_weights(x)


class PackedWeights:
    """Copies of weights that will not change, in the layout and the precision in which oneDNN multiplies them.

    Without one, every product converts its weights again. Each copy is made when a layer first needs it.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = {id(weight): weight for weight in weights}
        self._copies: dict[tuple[int, torch.dtype, bool], tuple[int, Tensor]] = {}
        self._networks: dict[nn.Module, tuple[list[int], nn.Module]] = {}

    def __contains__(self, weight: Tensor) -> bool:
        return id(weight) in self._weights

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeights, (list(self._weights.values()),)  # oneDNN's tensors can be neither copied nor pickled.

    def get(self, weight: Tensor, dtype: torch.dtype, transposed: bool = False) -> Tensor:
        """Give the packed copy of ``weight``, and make it first if it is missing or out of date."""
        key = id(weight), dtype, transposed
        if key not in self._copies or self._copies[key][0] != weight._version:  # `load_state_dict` may change it.
            plain = (weight.T if transposed else weight).detach().to(dtype).contiguous()
            self._copies[key] = weight._version, torch.ops.mkldnn._reorder_linear_weight(plain)
        return self._copies[key][1]

    def rebuilt(self, network: nn.Module, rebuild: Callable[[nn.Module], nn.Module]) -> nn.Module:
        """Give ``rebuild(network)``, made once; or ``network`` itself, if some of its weights are not among these."""
        if not hasattr(Tensor, "_version") or not all(weight in self for weight in network.parameters()):
            return network
        versions = [own._version for own in (*network.parameters(), *network.buffers())]
        if network not in self._networks or self._networks[network][0] != versions:
            self._networks[network] = versions, rebuild(network)
        return self._networks[network][1]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let this thread's layers use the copies."""
        token = _PACKED.set(self)
        try:
            yield
        finally:
            _PACKED.reset(token)


_PACKED: ContextVar[PackedWeights | None] = ContextVar("packed weights", default=None)


def packed_in_use() -> PackedWeights | None:
    return _PACKED.get()


class Linear(nn.Linear):
    """``nn.Linear``, with its large products done by oneDNN where that is the faster."""

    def forward(self, x: Tensor) -> Tensor:
        if packed := self._packed(x):
            x = x.to(_compute_dtype(x))
            if x.requires_grad:
                return _PackedProduct.apply(x, self.weight, self.bias, packed)
            return _shaped_like(x, product(_rounded_rows(x), packed.get(self.weight, x.dtype), self.bias))
        if x.is_cpu and torch.is_autocast_enabled("cpu") and x.numel():  # torch hands these to oneDNN itself.
            return _shaped_like(x, super().forward(_rounded_rows(x)))
        if _uses_onednn(x) and x.numel() * self.out_features >= _LEAST_PRODUCTS:
            return _Product.apply(x, self.weight, self.bias)
        return super().forward(x)

    def _packed(self, x: Tensor) -> PackedWeights | None:
        """Give the packed weights in use, if this layer can multiply ``x`` by them."""
        packed, weight = packed_in_use(), self.weight
        if not packed or weight not in packed or weight.numel() < _LEAST_PACKED:
            return None
        learns = torch.is_grad_enabled() and any(own.requires_grad for own in self.parameters())
        return packed if not learns and x.numel() and packs_weights(x) else None


class LinearWithGELU(Linear):
    """``Linear``, then the tanh form of GELU. With packed weights and AVX-512, oneDNN does both in one pass."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not (packed := self._packed(x)):
            return F.gelu(super().forward(x), approximate="tanh")
        if not _uses_onednn(x):
            return _gelu_in_place(super().forward(x))
        dtype = _compute_dtype(x)
        return _shaped_like(x, product(_rounded_rows(x.to(dtype)), packed.get(self.weight, dtype), self.bias, True))


def _gelu_in_place(x: Tensor) -> Tensor:
    """Apply GELU's tanh form by ``(1 + tanh(u)) / 2 = sigmoid(2u)``. With AVX2, a sigmoid is far quicker."""
    slope = math.sqrt(8 / math.pi)
    return x.mul_(torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_())


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Compute ``x @ weight.T + bias`` by oneDNN, with no gradient."""
    then, form = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, None if bias is None else bias.to(x.dtype), then, [], form)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = _rounded_rows(x)
        context.save_for_backward(rows, weight)
        return _shaped_like(x, product(rows, weight, bias)).detach()  # As a view, it could not be changed in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed, rows = context.saved_tensors, context.needs_input_grad, _rounded_rows(gradient)
        return (
            _shaped_like(gradient, product(rows, weight.T)) if needed[0] else None,
            product(rows.T, x.T) if needed[1] else None,
            rows.sum(dim=0) if needed[2] else None,
        )


class _PackedProduct(torch.autograd.Function):
    """The product with a frozen layer, which passes a gradient on to its input alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packed: PackedWeights) -> Tensor:
        context.weight, context.packed = weight, packed
        return _shaped_like(x, product(_rounded_rows(x), packed.get(weight, x.dtype), bias)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = context.packed.get(context.weight, gradient.dtype, transposed=True)
        return _shaped_like(gradient, product(_rounded_rows(gradient), weight)), None, None, None


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _rounded_rows(x: Tensor) -> Tensor:
    """Flatten ``x`` to a matrix, and pad it with up to a sixteenth more rows of zeros.

    oneDNN compiles and keeps a kernel for each shape. One for each batch's count of tokens would cost gigabytes.
    """
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    missing = -len(rows) % 2 ** max(0, len(rows).bit_length() - 5)
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows[: x.shape[:-1].numel()].view(*x.shape[:-1], -1)


def use_fast_linear_layers(network: nn.Module) -> None:
    """Make every ``nn.Linear`` a ``Linear``, and join the first of a SigLIP-style MLP to its activation."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    mlps: list[Any] = [module for module in network.modules() if hasattr(module, "activation_fn")]
    for mlp in mlps:
        if type(getattr(mlp, "fc1", None)) is Linear and type(mlp.activation_fn).__name__ == "GELUTanh":
            mlp.fc1.__class__, mlp.activation_fn = LinearWithGELU, nn.Identity()


def with_folded_norms(network: nn.Module) -> nn.Module:
    """Copy ``network``, with each batch norm folded into the convolution listed before it, which must be its input."""
    folded = copy.deepcopy(network)
    for module in list(folded.modules()):
        for (name, convolution), (norm_name, norm) in pairwise(list(module.named_children())):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, name, fuse_conv_bn_eval(convolution, norm))
                setattr(module, norm_name, nn.Identity())
    return nn.utils.convert_conv2d_weight_memory_format(folded, torch.channels_last)
