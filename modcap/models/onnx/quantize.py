"""Quantises a graph's linear layers to 8 bits, with no calibration data.

Each token gets a scale of its own, so its result does not depend on what else is in the batch. A Transformer has a few
channels far larger than the rest, which would take up that scale. So each block of channels is first rotated by a
Hadamard matrix, which spreads them out, and the weights are rotated to match (as in QuaRot; Ashkboos et al. 2024).
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from scipy.linalg import hadamard

_BLOCK = 32
# Inputs and weights both run from -90 to 90, and inputs are shifted to begin at 0. AVX2 adds two products in 16 bits,
# which 2 * 180 * 90 just fits.
_LEVELS = 90
_LEAST_SCALE = 1e-20  # That of a row of zeros.
_CONTRIB = "com.microsoft"  # The operators that only ONNX Runtime has.


def quantize(model: ir.Model) -> None:
    """Turn each ``MatMul`` with a fixed matrix into a product of integers, in place."""
    graph, nodes = model.graph, _Nodes(model.graph)
    quantized: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # Layers that read one input share its integers.
    for node in list(graph):
        if node.op_type != "MatMul" or (weight := _fixed_matrix(node.inputs[1])) is None:
            continue
        nodes.before, x = node, node.inputs[0]
        assert x is not None
        rotation = _hadamard(math.gcd(len(weight), _BLOCK))
        if x not in quantized:
            quantized[x] = _quantize_rows(nodes, x, rotation)
        integers, row_scales = quantized[x]
        fixed = (*_quantize_columns(weight, rotation), np.uint8(_LEVELS))
        columns, column_scales, zero = map(nodes.constant, fixed)
        one = nodes.constant(np.float32(1))
        product = nodes.add("MatMulIntegerToFloat", integers, columns, one, column_scales, zero, domain=_CONTRIB)
        result = nodes.add("Mul", product, row_scales)
        ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, [result])
    graph.opset_imports[_CONTRIB] = 1
    RemoveUnusedNodesPass()(model)


def _fixed_matrix(value: ir.Value | None) -> np.ndarray | None:
    """Give the matrix of floats that ``value`` always is, or ``None``."""
    if value is None:
        return None
    if (node := value.producer()) and node.op_type == "Transpose":
        matrix = _fixed_matrix(node.inputs[0])
        return None if matrix is None else matrix.transpose(node.attributes.get_ints("perm"))
    tensor = value.const_value
    return (
        tensor.numpy() if tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT else None
    )


def _hadamard(size: int) -> np.ndarray:
    """Give the symmetric, orthogonal matrix whose entries all have one magnitude. ``size`` is a power of 2."""
    return (hadamard(size) / math.sqrt(size)).astype(np.float32)


def _quantize_columns(weight: np.ndarray, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rotate ``weight``, ``(inputs, outputs)``, and give its integers and each output's scale."""
    rotated = (weight.T.reshape(-1, len(rotation)) @ rotation).reshape(weight.T.shape).T
    scales = np.maximum(np.abs(rotated).max(axis=0) / _LEVELS, _LEAST_SCALE)
    return np.rint(rotated / scales).astype(np.int8, order="C"), scales


def _quantize_rows(nodes: "_Nodes", x: ir.Value, rotation: np.ndarray) -> tuple[ir.Value, ir.Value]:
    """Add the nodes that rotate ``x``, ``(..., inputs)``, and give its integers and each row's scale, ``(..., 1)``."""
    add, constant = nodes.add, nodes.constant
    blocks = add("Reshape", x, constant(np.array([-1, len(rotation)])))
    rotated = add("Reshape", add("MatMul", blocks, constant(rotation)), add("Shape", x))
    last_axis = constant(np.array([-1]))
    # Two reductions are quicker than Abs and one.
    largest = add("Max", add("ReduceMax", rotated, last_axis), add("Neg", add("ReduceMin", rotated, last_axis)))
    scales = add("Add", add("Div", largest, constant(np.float32(_LEVELS))), constant(np.float32(_LEAST_SCALE)))
    one, zero = constant(np.float32(1)), constant(np.uint8(_LEVELS))
    return add("QuantizeLinear", add("Div", rotated, scales), one, zero), scales


class _Nodes:
    """Adds nodes and constants to a graph. The nodes go in front of the node ``before``."""

    before: ir.Node

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.count = graph, 0

    def add(self, operator: str, *inputs: ir.Value, domain: str = "") -> ir.Value:
        node = ir.node(operator, inputs, domain=domain, name=self._name())
        node.outputs[0].name = self._name()
        self.graph.insert_before(self.before, node)
        return node.outputs[0]

    def constant(self, array: Any) -> ir.Value:
        value = ir.val(self._name(), const_value=ir.tensor(np.asarray(array)))
        self.graph.register_initializer(value)
        return value

    def _name(self) -> str:
        self.count += 1
        return f"int8_{self.count}"
