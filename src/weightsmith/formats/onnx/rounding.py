"""Editing a copy of a float16 graph, so that a CPU computes what a GPU would.

onnxruntime on a CPU computes most float16 nodes in float32, and drops the casts between them. The copy
computes all of them in float32, and then rounds each result itself.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.graph import inputs_of, name_of, with_inner_nodes

_FLOAT16 = ir.DataType.FLOAT16
_FLOAT32 = ir.DataType.FLOAT
# These only move or select their inputs' elements, which are rounded already.
MOVING_OPERATORS = {
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split",
    "Concat", "Gather", "Where",
}  # fmt: skip


def round_like_float16(main_graph: ir.Graph, dtypes: Mapping[str, ir.DataType]) -> None:
    """Compute in float32, and round each value that `dtypes` has as float16, in subgraphs too.

    The session must not be optimized: that may remove the rounding, and would keep the upcast weights.
    """
    results = [
        (node, value)
        for node in main_graph.all_nodes()
        for value in node.outputs
        if dtypes.get(name_of(value)) == _FLOAT16 and node.op_type not in MOVING_OPERATORS
    ]
    compute_in_float32(main_graph)
    editor = GraphEditor(main_graph)
    for node, value in results:
        editor.move_after(node)
        _cast_for_readers(editor, value, [_FLOAT16, _FLOAT32])


def compute_in_float32(main_graph: ir.Graph) -> None:
    """Make every float16 value float32, apart from the main graph's inputs and outputs."""
    editor = GraphEditor(main_graph)
    float16_outputs = [value for value in main_graph.outputs if value.dtype == _FLOAT16]
    for graph in [main_graph, *main_graph.subgraphs()]:
        for node in graph:
            _attributes_to_float32(node)
            for value in node.outputs:
                if not value.is_graph_output():
                    value.type = None
                    value.shape = None
        given = list(graph.initializers.values())
        if graph is main_graph:
            given.extend(graph.inputs)
        _upcast_before_use(graph, editor, {value for value in given if value.dtype == _FLOAT16})
        for value in (*graph.inputs, *graph.outputs):
            if value.dtype == _FLOAT16 and value not in given:
                value.dtype = _FLOAT32

    editor.move_to_end(main_graph)
    for position, value in enumerate(list(main_graph.outputs)):
        if value in float16_outputs:
            main_graph.outputs[position] = _cast(editor, value, _FLOAT16)


def _attributes_to_float32(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value == _FLOAT16:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT32)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _FLOAT16:
            array = attribute.as_tensor().numpy().astype(np.float32)
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(array))


def _upcast_before_use(graph: ir.Graph, editor: GraphEditor, pending: set[ir.Value]) -> None:
    """Cast each of these just before it is first read, so that the weights are not all in memory at once."""
    if not pending:
        return
    for node in list(graph):
        if _is_lookup(node, pending):
            # Casting the rows that it gives is far less work than casting the whole table.
            editor.move_after(node)
            _cast_for_readers(editor, node.outputs[0], [_FLOAT32])
            continue
        editor.move_before(node)
        for reader in with_inner_nodes(node):
            for value in inputs_of(reader):
                if value in pending:
                    pending.remove(value)
                    _cast_for_readers(editor, value, [_FLOAT32])
    editor.move_to_end(graph)
    for value in list(graph.outputs):
        if value in pending:
            pending.remove(value)
            _cast_for_readers(editor, value, [_FLOAT32])


def _is_lookup(node: ir.Node, tables: set[ir.Value]) -> bool:
    """Whether it takes rows from one of these tables, and is the only node that reads it."""
    if node.op_type != "Gather" or node.outputs[0].is_graph_output():
        return False
    table = inputs_of(node)[0]
    return table in tables and len(table.uses()) == 1


def _cast_for_readers(editor: GraphEditor, value: ir.Value, dtypes: list[ir.DataType]) -> None:
    """Cast the value to each of the types in turn, and give the result to all that read it."""
    first = _cast(editor, value, dtypes[0])
    result = first
    for dtype in dtypes[1:]:
        result = _cast(editor, result, dtype)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    # The first cast was one of those readers.
    first_node = first.producer()
    assert first_node is not None
    first_node.replace_input_with(0, value)


def _cast(editor: GraphEditor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = editor.op("Cast", value, to=dtype)
    result.dtype = dtype
    result.shape = value.shape
    return result
