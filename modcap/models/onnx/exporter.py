"""The one exporter, which turns a torch module into an ONNX graph. ``--precision int8`` and exports both use it."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from modcap.errors import ConfigError, require

if TYPE_CHECKING:
    import onnx_ir

Axes = Mapping[str, Mapping[int, str]]  # For an input's name, the name of each axis whose length may vary.

OPSET = 20


def to_onnx(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], axes: Axes) -> "onnx_ir.Model":
    """Trace ``module`` on the CPU, in evaluation mode.

    Args:
        module: It takes ``inputs`` by position, and gives a tensor or a flat tuple of them.
        inputs: An example of each input, under its name in the graph. An axis that varies must be at least 2 long, as
            torch takes 0 and 1 for constants, and no two inputs may be the same tensor.
        outputs: The name of each result.
        axes: The axes that vary, as in ``{"pixels": {0: "images"}}``.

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
                opset_version=OPSET,
                dynamic_shapes=(shapes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(f"torch cannot export this {type(module).__name__} to ONNX: {reason}") from error
    assert program is not None
    for value in program.model.graph.inputs:
        for axis, name in axes.get(value.name, {}).items():
            value.shape[axis] = name
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These are stack traces, with the paths of this machine.
    return program.model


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
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
