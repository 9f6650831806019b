"""What the dynamic and the int4 quantizer share: finding weights, and replacing the nodes that read them.

Weights are read one at a time for their scales, and are rounded only when the file is saved.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.graph import inputs_of, name_of, optional_input, tensor_of
from weightsmith.formats.onnx.layers import is_stack, weights_of
from weightsmith.tensors.tensor import Array


class Weight:
    """A float32 initializer, seen with its axes in the order `axes` if that is given."""

    def __init__(self, value: ir.Value, axes: Sequence[int] | None = None) -> None:
        self.value = value
        self.name = name_of(value)
        self._tensor = tensor_of(value)
        stored_shape = self._tensor.shape.numpy()
        self.axes = tuple(axes or range(len(stored_shape)))
        self.shape = tuple(stored_shape[axis] for axis in self.axes)

    def read(self) -> Array:
        """Its values, which are not kept."""
        return self._tensor.numpy().transpose(self.axes)

    def require_finite(self, scales: Array) -> None:
        """Raise WeightsmithError if its scales show that it holds an infinity or a NaN."""
        if not np.isfinite(scales).all():
            raise WeightsmithError(
                f"quantize: '{self.name}' holds an infinity or a NaN. Leave it in float32 with keep_dtype."
            )


def weight_input(node: ir.Node, position: int, ranks: Sequence[int]) -> ir.Value | None:
    """The node's input at this position, if it is a float32 initializer of one of these ranks."""
    value = node.inputs[position]
    if value is None or not value.is_initializer() or value.const_value is None:
        return None
    tensor = value.const_value
    if tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) not in ranks or tensor.size == 0:
        return None
    return value


class WeightQuantizer(ABC):
    """Replaces nodes that read float32 weights by nodes that read quantized ones."""

    def __init__(self, model: ir.Model) -> None:
        self.editor = GraphEditor(model.graph)
        self._stacks = set(filter(is_stack, weights_of(model)))

    def apply(self, kept: set[ir.Node]) -> None:
        """Quantize each standard node that is not in `kept`, in subgraphs too."""
        for node in list(self.editor.main_graph.all_nodes()):
            if node in kept or node.domain:
                continue
            self.editor.move_before(node)
            stacks = [value for value in dict.fromkeys(inputs_of(node)) if value in self._stacks]
            outputs = None if stacks else self.quantize_node(node)
            for stack in stacks:
                outputs = self.quantize_stack(node, stack)
            if outputs is not None:
                self.editor.replace(node, outputs)

    @abstractmethod
    def quantize_node(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """Add nodes that compute this node's outputs, and return those. None leaves the node as it is."""

    @abstractmethod
    def quantize_stack(self, node: ir.Node, stack: ir.Value) -> Sequence[ir.Value] | None:
        """As `quantize_node`, for a node that reads a stack of experts. It may change that input instead."""

    @abstractmethod
    def multiply(self, node: ir.Node, activations: ir.Value, weight: Weight) -> ir.Value:
        """Add nodes for the product in `node`, whose weight has the shape (inputs, outputs)."""

    def quantize_product(self, node: ir.Node) -> list[ir.Value] | None:
        """`quantize_node` for a MatMul or a Gemm: `multiply`, with the Gemm's other steps around it."""
        editor = self.editor
        activations = node.inputs[0]
        weight = weight_input(node, 1, ranks=(2,))
        if activations is None or weight is None:
            return None
        if node.attributes.get_int("transA", 0):
            activations = editor.op("Transpose", activations, perm=[1, 0])
        axes = (1, 0) if node.attributes.get_int("transB", 0) else (0, 1)
        result = self.multiply(node, activations, Weight(weight, axes))

        alpha = node.attributes.get_float("alpha", 1.0)
        if alpha != 1:
            result = editor.op("Mul", result, editor.literal(alpha))
        bias = optional_input(node, 2)
        if bias is not None:
            beta = node.attributes.get_float("beta", 1.0)
            if beta != 1:
                bias = editor.op("Mul", bias, editor.literal(beta))
            result = editor.op("Add", result, bias)
        return [result]


def add_quantized(
    editor: GraphEditor,
    weight: Weight,
    dtype: ir.DataType,
    shape: Sequence[int],
    to_integers: Callable[[Array], Array],
) -> ir.Value:
    """Add the initializer of a weight's integers. `to_integers` is called when the file is saved."""

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(to_integers(weight.read())), dtype)

    return editor.initializer(f"{weight.name}_quantized", ir.LazyTensor(compute, dtype, ir.Shape(shape)))
