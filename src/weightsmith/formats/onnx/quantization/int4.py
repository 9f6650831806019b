"""`quantize: int4`: weights in four bits, with a scale for each block of inputs. Activations stay float.

The layers of `keep_int8` are stored in the same way, in eight bits. Only standard operators are written.
When onnxruntime loads the file, it makes its own MatMulNBits of the 4-bit products and unpacks the others.
"""

import math

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.options import DEFAULT_BLOCK_SIZE, INT4_OPSET, INT8_BLOCK_SIZE
from weightsmith.formats.onnx.quantization.weights import Weight, WeightQuantizer, weight_input
from weightsmith.tensors.tensor import Array


def quantize_int4(model: ir.Model, kept: set[ir.Node], in_int8: set[ir.Node], block_size: int) -> None:
    """Quantize the products and embeddings that are not in `kept`. Those in `in_int8` get eight bits."""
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


def fake_quantize_int4(rows: Array) -> Array:
    """The float values that a quantized matrix stands for, with blocks of the default size along its rows."""
    blocks = _split_into_blocks(rows, DEFAULT_BLOCK_SIZE)
    scales = _block_scales(blocks, bits=4)
    return _join_blocks(_to_integers(blocks, scales, bits=4) * scales, width=rows.shape[1])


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
        if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
            return self._quantize_embedding(node)
        return None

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

    def _quantize_embedding(self, node: ir.Node) -> list[ir.Value] | None:
        """Look up the packed rows, and unpack only those."""
        value = weight_input(node, 0, ranks=(2,))
        if value is None:
            return None
        op = self.editor.op
        table = Weight(value)
        indices = node.inputs[1]
        width = table.shape[1]
        bits, block_size = self._bits_and_block_size(node)
        # A narrow table needs no larger block than its width, but a block's size must be even.
        block_size = min(block_size, width + width % 2)
        padded_width = math.ceil(width / block_size) * block_size
        integers, scales = self.editor.shared(
            (table.value, "table", bits), lambda: self._add_table(table, bits, block_size)
        )

        blocks = op("Cast", op("Gather", integers, indices), to=ir.DataType.FLOAT)
        if bits == 4:
            blocks = self._unpack_nibbles(blocks)
        shape = op("Concat", op("Shape", indices), *self._int64s([padded_width]), axis=0)
        rows = op("Reshape", op("Mul", blocks, op("Gather", scales, indices)), shape)
        if padded_width != width:
            rows = op("Slice", rows, *self._int64s([0], [width], [-1]))
        return [rows]

    def _unpack_nibbles(self, packed: ir.Value) -> ir.Value:
        """Undo `_pack_nibbles` in the graph, on bytes that have been cast to float."""
        editor = self.editor
        high = editor.op("Floor", editor.op("Div", packed, editor.literal(16)))
        low = editor.op("Sub", packed, editor.op("Mul", high, editor.literal(16)))
        return editor.op("Sub", editor.op("Concat", low, high, axis=-1), editor.literal(8))

    def _add_matrix(self, weight: Weight, bits: int, block_size: int) -> tuple[ir.Value, ir.Value]:
        """Add the integers and the scales of a product's weight. Its blocks lie along the inputs' axis."""
        scales = _block_scales(_split_into_blocks(weight.read().T, block_size), bits)
        weight.require_finite(scales)

        def to_integers(array: Array) -> Array:
            blocks = _to_integers(_split_into_blocks(array.T, block_size), scales, bits)
            return _join_blocks(blocks, width=len(array)).T

        integers = self.add_quantized(weight, ir.DataType[f"INT{bits}"], weight.shape, to_integers)
        return integers, self.editor.constant(f"{weight.name}_scale", np.ascontiguousarray(scales[..., 0].T))

    def _add_table(self, table: Weight, bits: int, block_size: int) -> tuple[ir.Value, ir.Value]:
        """Add the integers and the scales of an embedding. Both have the axes (rows, blocks, values)."""
        scales = _block_scales(_split_into_blocks(table.read(), block_size), bits)
        table.require_finite(scales)

        def to_integers(array: Array) -> Array:
            blocks = _to_integers(_split_into_blocks(array, block_size), scales, bits)
            return _pack_nibbles(blocks) if bits == 4 else blocks

        dtype = ir.DataType.UINT8 if bits == 4 else ir.DataType.INT8
        rows, blocks_per_row, _ = scales.shape
        integers = self.add_quantized(
            table, dtype, (rows, blocks_per_row, block_size * bits // 8), to_integers
        )
        return integers, self.editor.constant(f"{table.name}_scale", scales)

    def _bits_and_block_size(self, node: ir.Node) -> tuple[int, int]:
        if node in self._in_int8:
            return 8, INT8_BLOCK_SIZE
        return 4, self._block_size

    def _int64s(self, *numbers: int | list[int]) -> list[ir.Value]:
        return [self.editor.literal(number, np.int64) for number in numbers]


def _split_into_blocks(rows: Array, block_size: int) -> Array:
    """A matrix in the shape (rows, blocks, block_size). Zeros fill up each row's last block."""
    padding = -rows.shape[1] % block_size
    if padding:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return rows.reshape(len(rows), -1, block_size)


def _join_blocks(blocks: Array, width: int) -> Array:
    """Undo `_split_into_blocks`."""
    return blocks.reshape(len(blocks), -1)[:, :width]


def _block_scales(blocks: Array, bits: int) -> Array:
    """Scales that map each block's largest magnitude to the least integer, so that all integers are used."""
    low = blocks.min(-1, keepdims=True)
    high = blocks.max(-1, keepdims=True)
    scales = np.where(-low > high, low, high) / np.float32(-(2 ** (bits - 1)))
    return np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales)


def _to_integers(blocks: Array, scales: Array, bits: int) -> Array:
    limit = 2 ** (bits - 1)
    # In place, so that there is only one float copy of the weight.
    scaled = blocks / scales
    np.rint(scaled, out=scaled)
    integers: Array = scaled.clip(-limit, limit - 1, out=scaled).astype(np.int8)
    return integers


def _pack_nibbles(blocks: Array) -> Array:
    """Gather takes no 4-bit type. So a byte holds two values, from the front and the back of a block."""
    low, high = np.split((blocks + 8).view(np.uint8), 2, axis=-1)
    packed: Array = low | high << 4
    return packed
