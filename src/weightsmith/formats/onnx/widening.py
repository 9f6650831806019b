"""Puts nodes of a float16 graph back into float32, between casts. It works in subgraphs too."""

from collections.abc import Mapping

import onnx_ir as ir

from weightsmith.formats.onnx.names import all_values, unused_name

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def inner_graphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


class Widener:
    def __init__(self, graph: ir.Graph, exact: Mapping[str, ir.TensorProtocol]) -> None:
        """`exact` has the float32 tensors to read instead of the rounded initializers of those names."""
        self._exact = exact
        self._taken = {value.name or "" for value in all_values(graph)}
        self._copies: dict[ir.Value, ir.Value] = {}

    def widen(self, node: ir.Node, original: ir.Node) -> None:
        """`original` is the node as it was in the float32 graph."""
        graph = node.graph
        assert graph is not None
        for index, (value, before) in enumerate(zip(node.inputs, original.inputs, strict=False)):
            if value is not None and _was_narrowed(value, before):
                node.replace_input_with(index, self._up(value, graph, node))
        for value, before in zip(node.outputs, original.outputs, strict=False):
            if _was_narrowed(value, before):
                graph.insert_after(node, self._down(value))
        for inner, was in zip(inner_graphs(node), inner_graphs(original), strict=True):
            for value, before in zip(inner.inputs, was.inputs, strict=True):
                if _was_narrowed(value, before):
                    inner.append(self._down(value))
            for index, (value, before) in enumerate(zip(list(inner.outputs), was.outputs, strict=True)):
                if _was_narrowed(value, before):
                    inner.append(cast := self._cast(value, _FLOAT))
                    inner.outputs[index] = cast.outputs[0]

    def _up(self, value: ir.Value, graph: ir.Graph, reader: ir.Node) -> ir.Value:
        if not (value.is_initializer() and value.name in self._exact):
            graph.insert_before(reader, cast := self._cast(value, _FLOAT))
            return cast.outputs[0]
        if value not in self._copies:
            assert isinstance(value.graph, ir.Graph)
            name = unused_name(f"{value.name}_float32", self._taken)
            tensor = ir.tensor(self._exact[value.name or ""].numpy(), name=name)
            self._copies[value] = ir.val(name, _FLOAT, value.shape, const_value=tensor)
            value.graph.register_initializer(self._copies[value])
        return self._copies[value]

    def _down(self, value: ir.Value) -> ir.Node:
        """Make the value float32, and give those that read it a cast of it."""
        cast = self._cast(None, _HALF, value)
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, value)
        value.type = ir.TensorType(_FLOAT)
        return cast

    def _cast(self, value: ir.Value | None, dtype: ir.DataType, like: ir.Value | None = None) -> ir.Node:
        like = like or value
        assert like is not None
        name = unused_name(f"{like.name}_{dtype.numpy().name}", self._taken)
        return ir.node(
            "Cast", [value], {"to": int(dtype)}, outputs=[ir.val(name, dtype, like.shape)], name=name
        )

    def drop_unread(self) -> None:
        """Where nothing reads the rounded initializer any more, the exact one takes its name."""
        for rounded, exact in self._copies.items():
            if not rounded.uses() and not rounded.is_graph_output():
                assert isinstance(rounded.graph, ir.Graph)
                name = rounded.name or ""
                del rounded.graph.initializers[name]
                exact.name = name


def _was_narrowed(value: ir.Value, before: ir.Value | None) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype == _HALF and before is not None and before.dtype == _FLOAT
