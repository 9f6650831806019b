"""`quantize: int4`: weights in four bits, with a scale for each block of inputs. Activations stay float.

The layers of `keep_int8` are stored in the same way, in eight bits. Only standard operators are written.
When onnxruntime loads the file, it makes its own MatMulNBits of the 4-bit products and unpacks the others.
"""

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.layers import indexed_axes
from weightsmith.formats.onnx.options import INT4_OPSET, INT8_BLOCK_SIZE
from weightsmith.formats.onnx.quantization.blocks import (
    BlockTable,
    block_scales,
    join_blocks,
    round_blocks,
    split_into_blocks,
)
from weightsmith.formats.onnx.quantization.weights import Weight, WeightQuantizer, add_quantized, weight_input
from weightsmith.tensors.tensor import Array


def quantize_int4(model: ir.Model, kept: set[ir.Node], in_int8: set[ir.Node], block_size: int) -> None:
    """Quantize the products, embeddings and experts that are not in `kept`. Those in `in_int8` get 8 bits."""
    _BlockQuantizer(model, in_int8, block_size).apply(kept)


def upgrade_to_int4_opset(model: ir.Model) -> None:
    """Convert a model of an older opset to the first one that has 4-bit types."""
    opset = model.opset_imports[""]
    if opset >= INT4_OPSET:
        return
    from onnxscript.version_converter import convert_version

    convert_version(model, INT4_OPSET, fallback=True)
    if model.opset_imports[""] != INT4_OPSET:
        raise WeightsmithError(
            f"quantize: int4 needs opset {INT4_OPSET}, and this graph can't be converted from {opset}. "
            f"Export it with `opset: {INT4_OPSET}`."
        )


class _BlockQuantizer(WeightQuantizer):
    def __init__(self, model: ir.Model, in_int8: set[ir.Node], block_size: int) -> None:
        super().__init__(model)
        self._in_int8 = in_int8
        self._block_size = block_size
        # The results of quantized products, and of sums with them.
        self._products: set[ir.Value | None] = set()

    def quantize_node(self, node: ir.Node) -> list[ir.Value] | None:
        if node.op_type in ("MatMul", "Gemm"):
            outputs = self.quantize_product(node)
            self._products.update(outputs or ())
            return outputs
        if node.op_type == "Add" and self._products.intersection(node.inputs):
            self._products.add(node.outputs[0])
        if node.op_type == "Relu" and node.inputs[0] in self._products:
            # Before a Relu, onnxruntime would unpack the whole weight on every run.
            return [self.editor.op("Max", node.inputs[0], self.editor.literal(0))]
        if node.op_type in ("Gather", "GatherND"):
            table = weight_input(node, 0, ranks=(2,))
            if table is not None and indexed_axes(node, table):
                return self.quantize_stack(node, table)
        return None

    def quantize_stack(self, node: ir.Node, stack: ir.Value) -> list[ir.Value] | None:
        return BlockTable(self.editor, stack, *self._bits_and_block_size(node)).read_by(node)

    def multiply(self, node: ir.Node, activations: ir.Value, weight: Weight) -> ir.Value:
        editor = self.editor
        bits, block_size = self._bits_and_block_size(node)
        integers, scales = editor.shared(
            (weight.value, weight.axes, bits), lambda: self._add_matrix(weight, bits, block_size)
        )
        if bits == 4:
            matrix = editor.op("DequantizeLinear", integers, scales, axis=0, block_size=block_size)
            return editor.op("MatMul", activations, matrix)
        # These are dequantized by hand, so that onnxruntime makes no MatMulNBits of them. That rounds the
        # activations too, which would lose more than 8-bit weights do.
        rows = editor.op("Range", *self._int64s(0, weight.shape[0], 1))
        row_scales = editor.op("Gather", scales, editor.op("Div", rows, *self._int64s(block_size)))
        matrix = editor.op("Mul", editor.op("Cast", integers, to=ir.DataType.FLOAT), row_scales)
        return editor.op("MatMul", activations, matrix)

    def _add_matrix(self, weight: Weight, bits: int, block_size: int) -> tuple[ir.Value, ir.Value]:
        """Add the integers and the scales of a product's weight. Its blocks lie along the inputs' axis."""
        scales = block_scales(split_into_blocks(weight.read().T, block_size), bits)
        weight.require_finite(scales)

        def to_integers(array: Array) -> Array:
            blocks = round_blocks(split_into_blocks(array.T, block_size), scales, bits)
            return join_blocks(blocks, width=len(array)).T

        integers = add_quantized(self.editor, weight, ir.DataType[f"INT{bits}"], weight.shape, to_integers)
        return integers, self.editor.constant(f"{weight.name}_scale", np.ascontiguousarray(scales[..., 0].T))

    def _bits_and_block_size(self, node: ir.Node) -> tuple[int, int]:
        if node in self._in_int8:
            return 8, INT8_BLOCK_SIZE
        return 4, self._block_size

    def _int64s(self, *numbers: int | list[int]) -> list[ir.Value]:
        return [self.editor.literal(number, np.int64) for number in numbers]
