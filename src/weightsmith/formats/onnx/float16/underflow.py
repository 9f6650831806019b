"""Finding the nodes in which float16 would lose small numbers that matter.

There are three kinds: a value that is tiny throughout, a tiny factor, and an epsilon. An epsilon is there for
inputs such as silence, which the samples may lack, so it is found by the graph's structure.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.graph import inputs_of, name_of
from weightsmith.formats.onnx.rounding import MOVING_OPERATORS

# Below this, float16 has ever fewer digits, and none under 3e-8.
FLOAT16_LEAST_NORMAL = 2.0**-14

# float16 can be wrong by over 0.4% in a smaller constant. The usual epsilon of 1e-5 is just above it.
_LEAST_CONSTANT = FLOAT16_LEAST_NORMAL / 8
# Their first two inputs scale each other.
_MULTIPLYING_OPERATORS = {"Mul", "Div", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
# These put a floor under a value, if their other operand is an epsilon.
_GUARDING_OPERATORS = {"Add", "Max", "Clip", "Where"}
# The steps from a guarded value to the quotient or the logarithm that it is guarded for.
_GUARDED_OPERATORS = {"Sqrt", "Pow", "Reciprocal", "Mul", "Div", "Log", "Cast", *MOVING_OPERATORS}
# The steps from squares to a variance, a power or a norm, and the most of them in a row.
_SUMMING_OPERATORS = {"ReduceMean", "ReduceSum", "Add", "Sqrt", "Cast", *MOVING_OPERATORS}
_MOST_SUMMING_STEPS = 4


def tiny_values(peaks: Mapping[str, float], headroom: float) -> set[str]:
    """The names of the values that would be subnormal throughout if they were `headroom` times smaller."""
    return {name for name, peak in peaks.items() if 0 < peak < FLOAT16_LEAST_NORMAL * headroom}


def nodes_with_tiny_constants(graph: ir.Graph, tiny: set[str]) -> set[ir.Node]:
    """The nodes that have a tiny factor, and those around an epsilon. One of `tiny` may be the epsilon."""
    nodes = set()
    for node in graph.all_nodes():
        inputs = inputs_of(node)
        if node.op_type in _MULTIPLYING_OPERATORS and any(map(_is_tiny_constant, inputs[:2])):
            nodes.add(node)
        if node.op_type in _GUARDING_OPERATORS and any(_is_epsilon(value, tiny) for value in inputs):
            nodes.add(node)
            nodes |= _steps_to_quotient(node)
            for value in inputs:
                nodes |= _steps_from_squares(value, _MOST_SUMMING_STEPS)
    return nodes


def is_tiny(tensor: ir.TensorProtocol) -> bool:
    """Whether it is a float32 tensor of which float16 would keep too few digits, even of the largest."""
    if tensor.dtype != ir.DataType.FLOAT or tensor.size == 0:
        return False
    array = tensor.numpy()
    # An ordinary weight's first elements settle it, and the others stay on disk.
    if np.abs(array.flat[:256]).max() >= _LEAST_CONSTANT:
        return False
    return bool(0 < max(array.max(), -array.min()) < _LEAST_CONSTANT)


def _is_tiny_constant(value: ir.Value) -> bool:
    return value.const_value is not None and is_tiny(value.const_value)


def _is_epsilon(value: ir.Value, tiny: set[str]) -> bool:
    if value.const_value is None:
        # An exporter may cast or expand the constant first.
        return name_of(value) in tiny
    return value.const_value.size == 1 and is_tiny(value.const_value)


def _steps_to_quotient(node: ir.Node) -> set[ir.Node]:
    """The nodes after this one whose operand can be as small as the epsilon, or as large as its inverse."""
    steps = set()
    for reader in node.outputs[0].consumers():
        if reader.op_type not in _GUARDED_OPERATORS:
            continue
        steps.add(reader)
        has_two_variables = all(value.const_value is None for value in inputs_of(reader))
        is_quotient = reader.op_type in ("Mul", "Div") and has_two_variables
        if not is_quotient and reader.op_type != "Log":
            steps |= _steps_to_quotient(reader)
    return steps


def _steps_from_squares(value: ir.Value, most_steps: int) -> set[ir.Node]:
    """The nodes that compute the value from squares, which underflow first. Empty if it is no such sum."""
    node = value.producer()
    if node is None:
        return set()
    inputs = inputs_of(node)
    if node.op_type in ("Pow", "ReduceL2", "ReduceSumSquare"):
        return {node}
    if node.op_type == "Mul" and inputs[0] is inputs[1]:
        return {node}
    if node.op_type not in _SUMMING_OPERATORS or most_steps == 0:
        return set()
    steps = set()
    for operand in inputs:
        steps |= _steps_from_squares(operand, most_steps - 1)
    if steps:
        steps.add(node)
    return steps
