"""Weights that a graph uses both ways round, as a language model's embedding and head."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.names import all_values, unused_name

# Below this many elements, a copy is cheaper than a node.
_SMALLEST = 1024
# This ends the name of the copy that `unshare_transposed` makes.
TRANSPOSED = ".transposed"


def share_transposed(graph: ir.Graph) -> None:
    """Store once an embedding whose transpose constant folding has stored as well."""
    tables = [v for v in graph.initializers.values() if any(n.op_type == "Gather" for n in v.consumers())]
    for table in tables:
        rows = table.const_value
        if rows is None or len(rows.shape) != 2 or rows.size < _SMALLEST:
            continue
        for value in list(graph.initializers.values()):
            copy = value.const_value
            if (
                copy is None
                or value in tables
                or (copy.dtype, copy.shape[::-1]) != (rows.dtype, rows.shape[:])
            ):
                continue
            if np.array_equal(copy.numpy(), rows.numpy().T):
                node = ir.node("Transpose", [table], {"perm": [1, 0]})
                graph.insert_before(graph[0], node)
                value.replace_all_uses_with(node.outputs[0])
                del graph.initializers[value.name or ""]
                node.outputs[0].name = value.name


def unshare_transposed(graph: ir.Graph) -> None:
    """Store each transposed weight by itself: quantizers pass over a product with a computed operand."""
    taken = {value.name or "" for value in all_values(graph)}
    for node in list(graph):
        source = node.inputs[0] if node.op_type == "Transpose" else None
        if source is None or source.const_value is None or node.outputs[0].is_graph_output():
            continue
        name = source.name or ""
        result = ir.Value(const_value=_transposed(source.const_value, node.attributes.get_ints("perm")))
        node.outputs[0].replace_all_uses_with(result)
        graph.remove(node, safe=True)
        if source.uses():
            name = unused_name(name + TRANSPOSED, taken)
        else:
            del graph.initializers[name]
        result.name = name
        graph.register_initializer(result)


def _transposed(tensor: ir.TensorProtocol, order: Sequence[int] | None) -> ir.TensorProtocol:
    shape = ir.Shape(np.broadcast_to(0, tensor.shape.numpy()).transpose(order).shape)
    return ir.LazyTensor(lambda: ir.tensor(tensor.numpy().transpose(order)), tensor.dtype, shape)
