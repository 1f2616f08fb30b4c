"""The one exporter, which turns a torch module into an ONNX graph. ``--precision int8`` and exports both use it."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from modcap.errors import ConfigError, require

if TYPE_CHECKING:
    import onnx_ir

Axes = Mapping[str, Mapping[int, str]]  # For an input's name, the name of each axis whose length may vary.

OPSET = 20


class Trace(NamedTuple):
    """A network with what ``to_onnx`` needs to trace it.

    Attributes:
        settings: All that its graph depends on besides the weights and the inputs' shapes, as plain data.
        operators: The network behind each operator, named as ``DOMAIN::NAME``, that ``module`` only stands in for with
            ``torch.onnx.ops.symbolic_multi_out``. It is traced once, however often it is used.
    """

    module: nn.Module
    inputs: Mapping[str, Tensor]
    outputs: Sequence[str]
    axes: Axes
    settings: Any
    opset: int = OPSET
    operators: Mapping[str, "Trace"] = {}

    def to_onnx(self) -> "onnx_ir.Model":
        model = to_onnx(self.module, self.inputs, self.outputs, self.axes, self.opset)
        for name, operator in self.operators.items():
            _inline(model, name, operator.to_onnx().graph)
        return model


class Function(nn.Module):
    """A function of tensors as a module that can be traced. ``network`` has the weights that it uses."""

    def __init__(self, function: Callable[..., Tensor], network: nn.Module) -> None:
        super().__init__()
        self.function, self.network = function, network

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def to_onnx(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], axes: Axes, opset: int = OPSET
) -> "onnx_ir.Model":
    """Trace ``module`` on the CPU, in evaluation mode.

    Args:
        module: It takes ``inputs`` by position, and gives a tensor or a flat tuple of them.
        inputs: An example of each input, under its name in the graph. An axis that varies must be at least 2 long, as
            torch takes 0 and 1 for constants, and no two inputs may be the same tensor.
        outputs: The name of each result.
        axes: The axes that vary, as in ``{"pixels": {0: "images"}}``.
        opset: The version of ONNX's operators.

    Raises:
        ConfigError: torch cannot export the module. The message gives torch's reason.
    """
    require("onnx", "an ONNX graph")
    shapes = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs]
    try:
        with _quiet(), torch.autocast("cpu", enabled=False):
            program = torch.onnx.export(
                _Positional(module).eval(),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=list(outputs),
                opset_version=opset,
                dynamic_shapes=(shapes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        if "inferred a static shape" in str(error.__cause__):  # There, the first line is only a heading.
            reason = "its code fixes the length of an axis that must vary, as a loop over the batch does."
        raise ConfigError(f"torch cannot export this {type(module).__name__} to ONNX: {reason}") from error
    assert program is not None
    for value in program.model.graph.inputs:
        assert value.name is not None
        assert value.shape is not None
        for axis, name in axes.get(value.name, {}).items():
            value.shape[axis] = name
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These are stack traces, with the paths of this machine.
    return program.model


def _inline(model: "onnx_ir.Model", operator: str, body: "onnx_ir.Graph") -> None:
    """Put a copy of ``body`` in the place of each of the model's nodes of this operator."""
    import onnx_ir as ir
    from onnx_ir.passes.common import InlinePass

    for value in list(body.initializers.values()):  # A function has none.
        constant = ir.node("Constant", [], {"value": value.const_value})
        body.insert_before(body[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
    body.initializers.clear()
    for node in body:
        for value in node.outputs:
            value.shape = None  # The names of its axes may mean others in the model.
    domain, name = operator.split("::")
    model.functions[domain, name, ""] = ir.Function(domain, name, graph=body, attributes=[])
    InlinePass()(model)
    model.opset_imports.pop(domain, None)


def save_graph(graph: "onnx_ir.Model", file: Path) -> None:
    """Write ``graph`` to ``file``, and its weights beside it to the same name with ``.data`` added."""
    import onnx_ir

    onnx_ir.save(graph, file, external_data=f"{file.name}.data")


class _Positional(nn.Module):
    """Hands a list of tensors to a module one by one, so that the module's own signature does not matter to torch."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return self.module(*inputs)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the warnings and logs of torch's exporter, which are for its own developers."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
