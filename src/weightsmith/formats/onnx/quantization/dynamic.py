"""`quantize: dynamic`: int8 weights, and activations that are scaled as the graph runs.

The numbers are those of onnxruntime's quantizer, which holds several copies of the model and loops over
channels in Python.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.editing import Editor, Weight, weight_at
from weightsmith.formats.onnx.rewriting import ONNXRUNTIME_DOMAIN
from weightsmith.tensors.tensor import Array

# x86 without VNNI adds pairs of signed products in 16 bits, which weights past 64 can overflow.
# The file would pass its check on one CPU and be wrong on another.
_LARGEST_SIGNED = 64


def needs_unsigned(model: ir.Model) -> bool:
    """Many runtimes have ConvInteger for unsigned weights only."""
    return any(node.op_type == "Conv" for node in model.graph.all_nodes())


def quantize_dynamic(model: ir.Model, spared: set[ir.Node]) -> None:
    steps = _Steps(model)
    steps.edit.replace_each(spared, steps.replace)
    if any(node.domain == ONNXRUNTIME_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports[ONNXRUNTIME_DOMAIN] = 1


class _Steps:
    def __init__(self, model: ir.Model) -> None:
        self.edit = Editor(model)
        self._signed = not needs_unsigned(model)

    def replace(self, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.op_type in ("MatMul", "Gemm"):
            return self.edit.product(self._multiply)
        step = {"Conv": self._convolve, "Gather": self._look_up, "LSTM": self._recur}.get(node.op_type)
        return step(node) if step else None

    def _multiply(self, given: ir.Value, weight: Weight) -> ir.Value:
        return self._in_integers("MatMulInteger", given, self._stored(weight, 0, self._signed))

    def _convolve(self, node: ir.Node) -> list[ir.Value] | None:
        given, bias, edit = node.inputs[0], node.inputs[2] if len(node.inputs) > 2 else None, self.edit
        if given is None or (value := weight_at(node, 1, (3, 4, 5))) is None:
            return None
        weight = Weight(value)
        result = self._in_integers("ConvInteger", given, self._stored(weight, None, False), **node.attributes)
        if bias is not None:
            channels = edit.number([1, -1] + [1] * (len(weight.shape) - 2), np.int64)
            result = edit("Add", result, edit("Reshape", bias, channels))
        return [result]

    def _look_up(self, node: ir.Node) -> list[ir.Value] | None:
        if (table := weight_at(node, 0, (2,))) is None:
            return None
        values, scale, zero = self._stored(Weight(table), None, False)
        rows = self.edit("Gather", values, node.inputs[1], **node.attributes)
        return [self.edit("DequantizeLinear", rows, scale, zero)]

    def _recur(self, node: ir.Node) -> Sequence[ir.Value] | None:
        first, second = (weight_at(node, position, (3,)) for position in (1, 2))
        is_batch_first = node.attributes.get_int("layout", 0) != 0
        if first is None or second is None or is_batch_first:
            return None
        w, r = (self._stored(Weight(each, (0, 2, 1)), 1, True) for each in (first, second))
        others = [*node.inputs[3:], *[None] * (8 - len(node.inputs))]
        attributes = {name: each for name, each in node.attributes.items() if name != "layout"}
        inputs = [node.inputs[0], w[0], r[0], *others, *w[1:], *r[1:]]
        return self.edit.several(
            "DynamicQuantizeLSTM", inputs, len(node.outputs), attributes, ONNXRUNTIME_DOMAIN
        )

    def _in_integers(
        self, operator: str, given: ir.Value, weight: Sequence[ir.Value], **attributes: ir.Attr
    ) -> ir.Value:
        """onnxruntime fuses just this pattern into one kernel."""
        edit = self.edit
        values, scale, zero = edit.once(
            (edit.node.graph, given), lambda: edit.several("DynamicQuantizeLinear", [given], 3, {})
        )
        sums = edit(operator, values, weight[0], zero, weight[2], **attributes)
        return edit("Mul", edit("Cast", sums, to=ir.DataType.FLOAT), edit("Mul", scale, weight[1]))

    def _stored(self, weight: Weight, over: int | None, signed: bool) -> Sequence[ir.Value]:
        """The integers, scales and zero points. Values along the axis `over` share a scale, or else all."""
        return self.edit.once((weight.value, weight.axes, over), lambda: self._store(weight, over, signed))

    def _store(self, weight: Weight, over: int | None, signed: bool) -> Sequence[ir.Value]:
        grid = _Grid(weight.read(), over, signed)
        weight.require_finite(grid.scale)
        return (
            self.edit.rounded(weight, grid.dtype, weight.shape, grid.round),
            self.edit.constant(f"{weight.name}_scale", grid.scale.squeeze(over)),
            self.edit.constant(f"{weight.name}_zero_point", grid.zero.squeeze(over)),
        )


class _Grid:
    def __init__(self, array: Array, over: int | None, signed: bool) -> None:
        low, high = (
            np.minimum(array.min(over, keepdims=True), 0),
            np.maximum(array.max(over, keepdims=True), 0),
        )
        if signed:
            low, high = np.minimum(low, -high), np.maximum(-low, high)
        self._ends = (-_LARGEST_SIGNED, _LARGEST_SIGNED) if signed else (0, 255)
        step = (high.astype(np.float64) - low) / (self._ends[1] - self._ends[0])
        step[step < np.finfo(np.float32).tiny] = 1
        self.dtype = ir.DataType.INT8 if signed else ir.DataType.UINT8
        self.scale = step.astype(np.float32)
        with np.errstate(invalid="ignore"):
            self.zero = (np.zeros_like(step) if signed else np.round(-low / step)).astype(self.dtype.numpy())

    def round(self, array: Array) -> Array:
        steps = array / self.scale
        np.rint(steps, out=steps)
        steps += self.zero
        rounded: Array = steps.clip(*self._ends, out=steps).astype(self.dtype.numpy())
        return rounded


def as_int8(array: Array, over: int | None, signed: bool) -> Array:
    """The values that the integers would stand for."""
    grid = _Grid(array, over, signed)
    values: Array = (grid.round(array).astype(np.float32) - grid.zero) * grid.scale
    return values
