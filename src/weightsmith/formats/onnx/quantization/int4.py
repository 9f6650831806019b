"""`quantize: int4`: weights in four bits, with a scale for each block of inputs. Activations stay float.

The layers of `keep_int8` are stored in the same way, in eight bits. Only standard operators are written.
When onnxruntime loads the file, it makes its own MatMulNBits of the 4-bit products and unpacks the others.
"""

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.editing import Editor, Weight, weight_at
from weightsmith.formats.onnx.options import DEFAULT_BLOCK_SIZE, INT4_OPSET, INT8_BLOCK_SIZE
from weightsmith.tensors.tensor import Array


def quantize_int4(model: ir.Model, spared: set[ir.Node], in_int8: set[ir.Node], block_size: int) -> None:
    steps = _Steps(model, in_int8, block_size)
    steps.edit.replace_each(spared, steps.replace)


def raise_opset(model: ir.Model) -> None:
    if (opset := model.opset_imports[""]) >= INT4_OPSET:
        return
    from onnxscript.version_converter import convert_version

    convert_version(model, INT4_OPSET, fallback=True)
    if model.opset_imports[""] != INT4_OPSET:
        raise WeightsmithError(
            f"quantize: int4 needs opset {INT4_OPSET}, and this graph can't be converted from {opset}. "
            f"Export it with `opset: {INT4_OPSET}`."
        )


class _Steps:
    def __init__(self, model: ir.Model, in_int8: set[ir.Node], block_size: int) -> None:
        self.edit = Editor(model)
        self._in_int8, self._size = in_int8, block_size
        self._products: set[ir.Value | None] = set()

    def replace(self, node: ir.Node) -> list[ir.Value] | None:
        if node.op_type in ("MatMul", "Gemm"):
            made = self.edit.product(self._multiply)
            self._products.update(made or ())
            return made
        if node.op_type == "Add" and self._products.intersection(node.inputs):
            self._products.add(node.outputs[0])
        if node.op_type == "Relu" and node.inputs[0] in self._products:
            # Before a Relu, onnxruntime would unpack the whole weight on every run.
            return [self.edit("Max", node.inputs[0], self.edit.number(0))]
        if node.op_type == "Gather" and not node.attributes.get_int("axis", 0):
            table = weight_at(node, 0, (2,))
            return None if table is None else [self._look_up(Weight(table), node.inputs[1])]
        return None

    def _bits_and_block_size(self) -> tuple[int, int]:
        return (8, INT8_BLOCK_SIZE) if self.edit.node in self._in_int8 else (4, self._size)

    def _multiply(self, given: ir.Value, weight: Weight) -> ir.Value:
        edit, (bits, size) = self.edit, self._bits_and_block_size()

        def store() -> tuple[ir.Value, ir.Value]:
            scales = _scales(_blocks(weight.read().T, size), bits)
            weight.require_finite(scales)

            def round_(array: Array) -> Array:
                steps = _steps(_blocks(array.T, size), scales, bits)
                return steps.reshape(len(steps), -1)[:, : len(array)].T

            values = edit.rounded(weight, ir.DataType[f"INT{bits}"], weight.shape, round_)
            return values, edit.constant(f"{weight.name}_scale", np.ascontiguousarray(scales[..., 0].T))

        values, scales = edit.once((weight.value, weight.axes, bits), store)
        if bits == 4:
            return edit("MatMul", given, edit("DequantizeLinear", values, scales, axis=0, block_size=size))
        # MatMulNBits rounds the activations too, which would lose more than these weights do.
        rows = edit("Range", *(edit.number(each, np.int64) for each in (0, weight.shape[0], 1)))
        scales = edit("Gather", scales, edit("Div", rows, edit.number(size, np.int64)))
        return edit("MatMul", given, edit("Mul", edit("Cast", values, to=ir.DataType.FLOAT), scales))

    def _look_up(self, table: Weight, indices: ir.Value | None) -> ir.Value:
        """Gather takes no 4-bit type, so a byte holds a value from each half of a block.

        Only the rows that are looked up are unpacked.
        """
        edit, (rows, width) = self.edit, table.shape
        bits, size = self._bits_and_block_size()
        size = min(size, width + width % 2)
        count = -(-width // size)

        def store() -> tuple[ir.Value, ir.Value]:
            scales = _scales(_blocks(table.read(), size), bits)
            table.require_finite(scales)

            def round_(array: Array) -> Array:
                steps = _steps(_blocks(array, size), scales, bits)
                if bits == 8:
                    return steps
                low, high = np.split((steps + 8).view(np.uint8), 2, axis=-1)
                packed: Array = low | high << 4
                return packed

            dtype = ir.DataType.INT8 if bits == 8 else ir.DataType.UINT8
            values = edit.rounded(table, dtype, (rows, count, size * bits // 8), round_)
            return values, edit.constant(f"{table.name}_scale", scales)

        values, scales = edit.once((table.value, "table", bits), store)
        steps = edit("Cast", edit("Gather", values, indices), to=ir.DataType.FLOAT)
        if bits == 4:
            high = edit("Floor", edit("Div", steps, edit.number(16)))
            low = edit("Sub", steps, edit("Mul", high, edit.number(16)))
            steps = edit("Sub", edit("Concat", low, high, axis=-1), edit.number(8))
        shape = edit("Concat", edit("Shape", indices), edit.number([count * size], np.int64), axis=0)
        found = edit("Reshape", edit("Mul", steps, edit("Gather", scales, indices)), shape)
        if count * size == width:
            return found
        return edit("Slice", found, *(edit.number([each], np.int64) for each in (0, width, -1)))


def as_int4(rows: Array) -> Array:
    """The values that the integers would stand for."""
    blocks = _blocks(rows, DEFAULT_BLOCK_SIZE)
    scales = _scales(blocks, 4)
    values: Array = (_steps(blocks, scales, 4) * scales).reshape(len(rows), -1)[:, : rows.shape[1]]
    return values


def _blocks(rows: Array, size: int) -> Array:
    """Of shape (rows, blocks, size). Zeros fill each row's last block."""
    missing = -rows.shape[1] % size
    return (np.pad(rows, ((0, 0), (0, missing))) if missing else rows).reshape(len(rows), -1, size)


def _scales(blocks: Array, bits: int) -> Array:
    """A block's largest value becomes the lowest step, whatever its sign, so that all steps are used."""
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    scales = np.where(-low > high, low, high) / np.float32(-(2 ** (bits - 1)))
    return np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales)


def _steps(blocks: Array, scales: Array, bits: int) -> Array:
    steps, end = blocks / scales, 2 ** (bits - 1)
    rounded: Array = np.rint(steps, out=steps).clip(-end, end - 1, out=steps).astype(np.int8)
    return rounded
