"""Keeping a graph clear of a pattern on which onnxruntime crashes while it loads the file.

Its MatmulTransposeFusion swaps the first two of Transpose, Cast and MatMul. If the Transpose moves the first
axis, and the operands differ in rank, it then gives up and leaves a broken graph. A Linear after a
batch-first recurrent layer is such a product. The file need not show the pattern: on a CPU, onnxruntime puts
a Cast before each float16 MatMul, and it first moves Transposes down through sums, Concats and the like.
"""

import onnx_ir as ir

from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.graph import inputs_of

# onnxruntime moves no Transpose through these.
_BARRIERS = {
    "MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "LayerNormalization", "Flatten", "Shape",
}  # fmt: skip
# On its way through these, a Transpose of later axes can become one of the first axis.
_RENUMBERING = {"Squeeze", "Gather", "Reshape", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"}
# From this opset on, Reshape can take a size of 0 literally.
_FIRST_ALLOWZERO_OPSET = 14


def shield_products(model: ir.Model) -> None:
    """Flatten each operand at risk, and restore its shape. That copies nothing, and stops any Transpose."""
    operands = [
        (node, position)
        for node in model.graph.all_nodes()
        if node.op_type == "MatMul" and not _has_equal_ranks(node)
        for position, value in enumerate(inputs_of(node))
        if _may_be_cast(value) and _may_be_transposed(value)
    ]
    if not operands:
        return
    editor = GraphEditor(model.graph)
    attributes = {"allowzero": 1} if model.opset_imports[""] >= _FIRST_ALLOWZERO_OPSET else {}
    for node, position in operands:
        value = inputs_of(node)[position]
        editor.move_before(node)
        same = editor.op("Reshape", editor.op("Flatten", value), editor.op("Shape", value), **attributes)
        same.type, same.shape = value.type, value.shape
        node.replace_input_with(position, same)


def _has_equal_ranks(product: ir.Node) -> bool:
    first, second = (value.shape for value in inputs_of(product))
    return first is not None and second is not None and len(first) == len(second)


def _may_be_cast(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and (value.dtype == ir.DataType.FLOAT16 or node.op_type == "Cast")


def _may_be_transposed(operand: ir.Value) -> bool:
    """Whether a Transpose of the first axis may end up right before this operand."""
    if operand.shape is not None and len(operand.shape) < 3:
        return False
    seen = set()
    # Each value, and whether the axes are renumbered between it and the operand.
    pending = [(operand, False)]
    while pending:
        entry = value, is_renumbered = pending.pop()
        node = value.producer()
        if entry in seen or node is None or _is_barrier(node):
            continue
        seen.add(entry)
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm")
            if order is None or is_renumbered or order[0] != 0:
                return True
        is_renumbered = is_renumbered or node.op_type in _RENUMBERING
        pending.extend((source, is_renumbered) for source in inputs_of(node))
    return False


def _is_barrier(node: ir.Node) -> bool:
    if node.op_type != "Reshape":
        return node.op_type in _BARRIERS
    # A Transpose passes only a Reshape of fixed sizes that joins no axes.
    before, after = inputs_of(node)[0].shape, node.outputs[0].shape
    return before is None or after is None or not before.is_static() or len(after) < len(before)
