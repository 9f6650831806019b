"""Weights that a graph uses both ways round, as a language model's embedding and head."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from weightsmith.formats.onnx.names import all_values, unused_name
from weightsmith.formats.onnx.rewriting import ONNXRUNTIME_DOMAIN, all_graphs, all_nodes, attributes

# Below this many elements, a copy is cheaper than a node.
_SMALLEST = 1024
# This ends the name of the copy that `unshare_transposed` makes.
TRANSPOSED = ".transposed"
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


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


def multiply_without_transposing(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """In a copy that is only measured, have products read a tied table as it is stored.

    Transposing it would copy it on every run. Returns the table for each transposed value that is gone.
    """
    graph = model.graph
    tables = {t.name: t for t in graph.initializer if len(t.dims) == 2 and t.data_type in _FLOATS}
    gone = {
        node.output[0]: tables[node.input[0]]
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in tables and attributes(node).get("perm") != [0, 1]
    }
    for node in all_nodes(graph):
        for position, name in enumerate(node.input):
            if (node.op_type, position) != ("MatMul", 1):
                gone.pop(name, None)
    for output in (output for each in all_graphs(graph) for output in each.output):
        gone.pop(output.name, None)
    for node in all_nodes(graph):
        if node.op_type == "MatMul" and node.input[1] in gone:
            node.op_type, node.domain = "FusedMatMul", ONNXRUNTIME_DOMAIN
            node.input[1] = gone[node.input[1]].name
            node.attribute.append(helper.make_attribute("transB", 1))
    for node in [node for node in graph.node if not gone.keys().isdisjoint(node.output)]:
        graph.node.remove(node)
    if gone and all(each.domain != ONNXRUNTIME_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(ONNXRUNTIME_DOMAIN, 1))
    return gone


def _transposed(tensor: ir.TensorProtocol, order: Sequence[int] | None) -> ir.TensorProtocol:
    shape = ir.Shape(np.broadcast_to(0, tensor.shape.numpy()).transpose(order).shape)
    return ir.LazyTensor(lambda: ir.tensor(tensor.numpy().transpose(order)), tensor.dtype, shape)
