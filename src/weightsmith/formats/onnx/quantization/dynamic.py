"""`quantize: dynamic`: int8 weights, and activations that are scaled as the graph runs.

The numbers are those of onnxruntime's quantizer, which holds several copies of the model and loops over
channels in Python.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.graph import ONNXRUNTIME_DOMAIN, optional_input
from weightsmith.formats.onnx.quantization.blocks import BlockTable
from weightsmith.formats.onnx.quantization.weights import Weight, WeightQuantizer, add_quantized, weight_input
from weightsmith.tensors.tensor import Array

# x86 without VNNI adds pairs of signed products in 16 bits, which weights past 64 can overflow.
# The file would pass its check on one CPU and be wrong on another.
_LARGEST_SIGNED = 64
# An LSTM's inputs after its two weights: the bias, the lengths, both initial states and the peepholes.
_OTHER_LSTM_INPUTS = range(3, 8)


class _Quantized(NamedTuple):
    """A quantized tensor in the graph."""

    integers: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def quantize_dynamic(model: ir.Model, kept: set[ir.Node]) -> None:
    """Quantize the products, convolutions, embeddings, experts and LSTMs that are not in `kept`."""
    _DynamicQuantizer(model).apply(kept)
    if any(node.domain == ONNXRUNTIME_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports[ONNXRUNTIME_DOMAIN] = 1


def needs_unsigned_weights(model: ir.Model) -> bool:
    """Whether it has convolutions. Many runtimes have ConvInteger for unsigned weights only."""
    return any(node.op_type == "Conv" for node in model.graph.all_nodes())


def fake_quantize_int8(array: Array, shared_axis: int | None, signed: bool) -> Array:
    """The float values that the quantized array stands for. `_Int8Scheme` explains the arguments."""
    scheme = _Int8Scheme(array, shared_axis, signed)
    values: Array = (scheme.to_integers(array).astype(np.float32) - scheme.zero_point) * scheme.scale
    return values


class _Int8Scheme:
    """The scales and zero points for one weight. Signed is symmetric, and unsigned is affine.

    The values along `shared_axis` have one scale. With None, all values have.
    """

    def __init__(self, array: Array, shared_axis: int | None, signed: bool) -> None:
        low = np.minimum(array.min(shared_axis, keepdims=True), 0)
        high = np.maximum(array.max(shared_axis, keepdims=True), 0)
        if signed:
            high = np.maximum(-low, high)
            low = -high
            self.dtype = ir.DataType.INT8
            self._least = -_LARGEST_SIGNED
            self._greatest = _LARGEST_SIGNED
        else:
            self.dtype = ir.DataType.UINT8
            self._least = 0
            self._greatest = 255
        scale = (high.astype(np.float64) - low) / (self._greatest - self._least)
        scale[scale < np.finfo(np.float32).tiny] = 1
        self.scale = scale.astype(np.float32)
        # A weight that is not finite is refused by its scales.
        with np.errstate(invalid="ignore"):
            zero_point = np.zeros_like(scale) if signed else np.round(-low / scale)
            self.zero_point = zero_point.astype(self.dtype.numpy())

    def to_integers(self, array: Array) -> Array:
        # In place, so that there is only one float copy of the weight.
        scaled = array / self.scale
        np.rint(scaled, out=scaled)
        scaled += self.zero_point
        integers: Array = scaled.clip(self._least, self._greatest, out=scaled).astype(self.dtype.numpy())
        return integers


class _DynamicQuantizer(WeightQuantizer):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._signed_products = not needs_unsigned_weights(model)

    def quantize_node(self, node: ir.Node) -> Sequence[ir.Value] | None:
        match node.op_type:
            case "MatMul" | "Gemm":
                return self.quantize_product(node)
            case "Conv":
                return self._quantize_convolution(node)
            case "Gather" | "GatherND":
                return self._quantize_embedding(node)
            case "LSTM":
                return self._quantize_lstm(node)
        return None

    def quantize_stack(self, node: ir.Node, stack: ir.Value) -> Sequence[ir.Value] | None:
        # The product stays in float32: each token meets other weights, so no kernel could prepare them.
        return BlockTable(self.editor, stack, bits=8, block_size=None).read_by(node)

    def multiply(self, node: ir.Node, activations: ir.Value, weight: Weight) -> ir.Value:
        quantized = self._quantized_weight(weight, shared_axis=0, signed=self._signed_products)
        return self._integer_operator("MatMulInteger", activations, quantized)

    def _quantize_convolution(self, node: ir.Node) -> list[ir.Value] | None:
        editor = self.editor
        activations = node.inputs[0]
        kernel = weight_input(node, 1, ranks=(3, 4, 5))
        if activations is None or kernel is None:
            return None
        weight = Weight(kernel)
        quantized = self._quantized_weight(weight, shared_axis=None, signed=False)
        result = self._integer_operator("ConvInteger", activations, quantized, **node.attributes)
        bias = optional_input(node, 2)
        if bias is not None:
            spatial_axes = len(weight.shape) - 2
            bias_shape = editor.literal([1, -1] + [1] * spatial_axes, np.int64)
            result = editor.op("Add", result, editor.op("Reshape", bias, bias_shape))
        return [result]

    def _quantize_embedding(self, node: ir.Node) -> list[ir.Value] | None:
        table = weight_input(node, 0, ranks=(2,))
        if table is None:
            return None
        quantized = self._quantized_weight(Weight(table), shared_axis=None, signed=False)
        rows = self.editor.op(node.op_type, quantized.integers, node.inputs[1], **node.attributes)
        return [self.editor.op("DequantizeLinear", rows, quantized.scale, quantized.zero_point)]

    def _quantize_lstm(self, node: ir.Node) -> Sequence[ir.Value] | None:
        input_weight = weight_input(node, 1, ranks=(3,))
        recurrent_weight = weight_input(node, 2, ranks=(3,))
        is_batch_first = node.attributes.get_int("layout", 0) != 0
        if input_weight is None or recurrent_weight is None or is_batch_first:
            return None
        # The quantized operator takes each direction's matrix transposed.
        for_input = self._quantized_weight(Weight(input_weight, (0, 2, 1)), shared_axis=1, signed=True)
        for_state = self._quantized_weight(Weight(recurrent_weight, (0, 2, 1)), shared_axis=1, signed=True)
        inputs = [node.inputs[0], for_input.integers, for_state.integers]
        inputs += [optional_input(node, position) for position in _OTHER_LSTM_INPUTS]
        inputs += [for_input.scale, for_input.zero_point, for_state.scale, for_state.zero_point]
        attributes = {name: attribute for name, attribute in node.attributes.items() if name != "layout"}
        lstm = self.editor.add_node(
            "DynamicQuantizeLSTM", inputs, attributes, len(node.outputs), ONNXRUNTIME_DOMAIN
        )
        return lstm.outputs

    def _integer_operator(
        self, operator: str, activations: ir.Value, weight: _Quantized, **attributes: ir.Attr
    ) -> ir.Value:
        """Quantize the activations, apply the operator, and scale back.

        onnxruntime fuses just this pattern into one kernel.
        """
        op = self.editor.op
        operand = self._quantized_activations(activations)
        sums = op(
            operator, operand.integers, weight.integers, operand.zero_point, weight.zero_point, **attributes
        )
        return op("Mul", op("Cast", sums, to=ir.DataType.FLOAT), op("Mul", operand.scale, weight.scale))

    def _quantized_activations(self, activations: ir.Value) -> _Quantized:
        """They are quantized once for all their readers in one graph."""

        def add() -> _Quantized:
            node = self.editor.add_node("DynamicQuantizeLinear", [activations], {}, num_outputs=3)
            return _Quantized(*node.outputs)

        return self.editor.shared((self.editor.graph, activations), add)

    def _quantized_weight(self, weight: Weight, shared_axis: int | None, signed: bool) -> _Quantized:
        """It is stored once for all the nodes that read it in the same way."""

        def add() -> _Quantized:
            scheme = _Int8Scheme(weight.read(), shared_axis, signed)
            weight.require_finite(scheme.scale)
            return _Quantized(
                add_quantized(self.editor, weight, scheme.dtype, weight.shape, scheme.to_integers),
                self.editor.constant(f"{weight.name}_scale", scheme.scale.squeeze(shared_axis)),
                self.editor.constant(f"{weight.name}_zero_point", scheme.zero_point.squeeze(shared_axis)),
            )

        return self.editor.shared((weight.value, weight.axes, shared_axis), add)
