"""Weights that a graph reads both as they are and transposed, as a language model's embedding and head."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.graph import (
    ONNXRUNTIME_DOMAIN,
    name_of,
    tensor_of,
    unused_name,
    value_names,
)

# This ends the name of the copy that `unshare_transposed` makes.
TRANSPOSED_SUFFIX = ".transposed"
# Below this many elements, a copy is cheaper than a node.
_SMALLEST_SHARED = 1024


def share_transposed(graph: ir.Graph) -> None:
    """Where constant folding has stored an embedding's transpose too, compute that with a node instead."""
    tables = [value for value in graph.initializers.values() if _is_looked_up(value)]
    for table in tables:
        rows = table.const_value
        if rows is None or len(rows.shape) != 2 or rows.size < _SMALLEST_SHARED:
            continue
        for value in list(graph.initializers.values()):
            if value not in tables and _is_transpose_of(value.const_value, rows):
                node = ir.node("Transpose", [table], {"perm": [1, 0]})
                graph.insert_before(graph[0], node)
                value.replace_all_uses_with(node.outputs[0])
                del graph.initializers[name_of(value)]
                node.outputs[0].name = value.name


def unshare_transposed(graph: ir.Graph) -> None:
    """Store each transposed weight by itself, since quantizers skip a product with a computed operand."""
    taken = value_names(graph)
    for node in list(graph):
        weight = _transposed_weight(node)
        if weight is None:
            continue
        transposed = ir.Value(
            const_value=_lazy_transpose(tensor_of(weight), node.attributes.get_ints("perm"))
        )
        node.outputs[0].replace_all_uses_with(transposed)
        graph.remove(node, safe=True)
        if weight.uses():
            transposed.name = unused_name(name_of(weight) + TRANSPOSED_SUFFIX, taken)
        else:
            del graph.initializers[name_of(weight)]
            transposed.name = weight.name
        graph.register_initializer(transposed)


def multiply_without_transposing(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Have products read a tied table as it is stored. Transposing it would copy it on every run.

    This is for a copy that is only measured, since it uses an operator of onnxruntime's own. It returns the
    table for each transposed value that is gone, by that value's name.
    """
    tables = {}
    for node in list(model.graph):
        weight = _transposed_weight(node)
        if weight is None or not _is_float_matrix(tensor_of(weight)):
            continue
        swaps_axes = list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        uses = list(node.outputs[0].uses())
        if not swaps_axes or not all(
            reader.op_type == "MatMul" and position == 1 for reader, position in uses
        ):
            continue
        for product, position in uses:
            product.op_type = "FusedMatMul"
            product.domain = ONNXRUNTIME_DOMAIN
            product.attributes["transB"] = ir.AttrInt64("transB", 1)
            product.replace_input_with(position, weight)
        tables[name_of(node.outputs[0])] = tensor_of(weight)
        model.graph.remove(node, safe=True)
        model.opset_imports.setdefault(ONNXRUNTIME_DOMAIN, 1)
    return tables


def _is_looked_up(value: ir.Value) -> bool:
    return any(node.op_type == "Gather" for node in value.consumers())


def _is_transpose_of(tensor: ir.TensorProtocol | None, rows: ir.TensorProtocol) -> bool:
    if tensor is None or tensor.dtype != rows.dtype or tensor.shape.numpy()[::-1] != rows.shape.numpy():
        return False
    return np.array_equal(tensor.numpy(), rows.numpy().T)


def _is_float_matrix(tensor: ir.TensorProtocol) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _transposed_weight(node: ir.Node) -> ir.Value | None:
    """The initializer that the node transposes, if it does that and the graph doesn't return the result."""
    if node.op_type != "Transpose" or node.outputs[0].is_graph_output():
        return None
    source = node.inputs[0]
    if source is None or source.const_value is None:
        return None
    return source


def _lazy_transpose(tensor: ir.TensorProtocol, order: Sequence[int] | None) -> ir.TensorProtocol:
    shape = ir.Shape(np.broadcast_to(0, tensor.shape.numpy()).transpose(order).shape)
    return ir.LazyTensor(lambda: ir.tensor(tensor.numpy().transpose(order)), tensor.dtype, shape)
