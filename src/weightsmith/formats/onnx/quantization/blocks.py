"""Weights with a scale for each block of values, and tables of them that the graph unpacks by itself.

The int4 quantizer stores embeddings as such tables, and both quantizers store stacks of experts so.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.graph import inputs_of
from weightsmith.formats.onnx.layers import indexed_axes
from weightsmith.formats.onnx.quantization.weights import Weight, add_quantized
from weightsmith.tensors.tensor import Array


class _Stored(NamedTuple):
    """A table's initializers. In both, its last axis is split into blocks and their values."""

    integers: ir.Value
    scales: ir.Value


class BlockTable:
    """A weight of two or more axes in 4 or 8 bits, with blocks along its last axis."""

    def __init__(self, editor: GraphEditor, value: ir.Value, bits: int, block_size: int | None) -> None:
        """With a `block_size` of None, each row is one block."""
        self._editor = editor
        self._weight = Weight(value)
        self._bits = bits
        self._width = self._weight.shape[-1]
        # A narrow table needs no larger block than its width, but a block's size must be even.
        widest = self._width + self._width % 2
        self._block_size = min(block_size or widest, widest)

    def read_by(self, node: ir.Node) -> list[ir.Value] | None:
        """Add the nodes by which `node` reads it. For a lookup, they replace it, and give these outputs."""
        if indexed_axes(node, self._weight.value):
            return [self._look_up(node)]
        editor = self._editor
        unpacked = editor.shared((editor.graph, self._weight.value, self._bits), self._unpack_all)
        editor.replace_input(node, self._weight.value, unpacked)
        return None

    def _look_up(self, node: ir.Node) -> ir.Value:
        """Look up the packed rows, and unpack only those."""
        op = self._editor.op
        indices = inputs_of(node)[1]
        integers, scales = (op(node.op_type, part, indices) for part in self._stored())
        looked_up = op("Shape", indices)
        if node.op_type == "GatherND":
            looked_up = op("Slice", looked_up, *self._int64s([0], [-1]))
        inner_shape = self._padded_shape()[indexed_axes(node, self._weight.value) :]
        return self._unpack(integers, scales, op("Concat", looked_up, *self._int64s(inner_shape), axis=0))

    def _unpack_all(self) -> ir.Value:
        """A runtime does this once, when it loads the file."""
        return self._unpack(*self._stored(), *self._int64s(self._padded_shape()))

    def _unpack(self, integers: ir.Value, scales: ir.Value, padded_shape: ir.Value) -> ir.Value:
        op = self._editor.op
        blocks = op("Cast", integers, to=ir.DataType.FLOAT)
        if self._bits == 4:
            blocks = self._unpack_nibbles(blocks)
        rows = op("Reshape", op("Mul", blocks, scales), padded_shape)
        if self._width % self._block_size:
            rows = op("Slice", rows, *self._int64s([0], [self._width], [-1]))
        return rows

    def _unpack_nibbles(self, packed: ir.Value) -> ir.Value:
        """Undo `_pack_nibbles` in the graph, on bytes that have been cast to float."""
        editor = self._editor
        high = editor.op("Floor", editor.op("Div", packed, editor.literal(16)))
        low = editor.op("Sub", packed, editor.op("Mul", high, editor.literal(16)))
        return editor.op("Sub", editor.op("Concat", low, high, axis=-1), editor.literal(8))

    def _padded_shape(self) -> list[int]:
        return [*self._weight.shape[:-1], math.ceil(self._width / self._block_size) * self._block_size]

    def _stored(self) -> _Stored:
        return self._editor.shared((self._weight.value, "table", self._bits), self._store)

    def _store(self) -> _Stored:
        weight, bits, block_size = self._weight, self._bits, self._block_size
        scales = block_scales(split_into_blocks(weight.read(), block_size), bits)
        weight.require_finite(scales)

        def to_integers(array: Array) -> Array:
            blocks = round_blocks(split_into_blocks(array, block_size), scales, bits)
            return _pack_nibbles(blocks) if bits == 4 else blocks

        dtype = ir.DataType.UINT8 if bits == 4 else ir.DataType.INT8
        shape = (*scales.shape[:-1], block_size * bits // 8)
        integers = add_quantized(self._editor, weight, dtype, shape, to_integers)
        return _Stored(integers, self._editor.constant(f"{weight.name}_scale", scales))

    def _int64s(self, *lists: list[int]) -> list[ir.Value]:
        return [self._editor.literal(numbers, np.int64) for numbers in lists]


def fake_quantize_blocks(rows: Array, bits: int, block_size: int) -> Array:
    """The float values that a quantized matrix stands for, with blocks along its rows."""
    blocks = split_into_blocks(rows, block_size)
    scales = block_scales(blocks, bits)
    return join_blocks(round_blocks(blocks, scales, bits) * scales, width=rows.shape[1])


def split_into_blocks(rows: Array, block_size: int) -> Array:
    """The array with its last axis as (blocks, block_size). Zeros fill up each row's last block."""
    padding = -rows.shape[-1] % block_size
    if padding:
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, padding)])
    return rows.reshape(*rows.shape[:-1], -1, block_size)


def join_blocks(blocks: Array, width: int) -> Array:
    """Undo `split_into_blocks` for a matrix."""
    return blocks.reshape(len(blocks), -1)[:, :width]


def block_scales(blocks: Array, bits: int) -> Array:
    """Scales that map each block's largest magnitude to the least integer, so that all integers are used."""
    low = blocks.min(-1, keepdims=True)
    high = blocks.max(-1, keepdims=True)
    scales = np.where(-low > high, low, high) / np.float32(-(2 ** (bits - 1)))
    return np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales)


def round_blocks(blocks: Array, scales: Array, bits: int) -> Array:
    """The integers that stand for the blocks' values."""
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
