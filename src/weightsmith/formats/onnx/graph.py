"""Walking an onnx-ir graph, and reading and choosing the names in it."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from weightsmith.models.ports import Port

# The domain of the operators that only onnxruntime has.
ONNXRUNTIME_DOMAIN = "com.microsoft"


def name_of(part: ir.Value | ir.Node | ir.Graph) -> str:
    """Its name, or the empty string if it has none."""
    return part.name or ""


def tensor_of(initializer: ir.Value) -> ir.TensorProtocol:
    """The tensor of a value that is known to have one."""
    assert initializer.const_value is not None
    return initializer.const_value


def graph_of(part: ir.Value | ir.Node) -> ir.Graph:
    """The graph or subgraph that it is known to be in."""
    assert isinstance(part.graph, ir.Graph)
    return part.graph


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    """The node's input at this position, or None if it is left out."""
    if position < len(node.inputs):
        return node.inputs[position]
    return None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    attributes = node.attributes.values()
    return [attribute.as_graph() for attribute in attributes if attribute.type == ir.AttributeType.GRAPH]


def with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes of its subgraphs at any depth, and then the node itself: the order in which they finish."""
    for subgraph in subgraphs_of(node):
        for inner in subgraph:
            yield from with_inner_nodes(inner)
    yield node


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The inputs, initializers and nodes' outputs, in subgraphs too. The caller may rename them meanwhile."""
    for body in (graph, *graph.subgraphs()):
        yield from body.inputs
        yield from list(body.initializers.values())
        for node in body:
            yield from node.outputs


def value_names(graph: ir.Graph) -> set[str]:
    """The names that are taken by `all_values`."""
    return {name_of(value) for value in all_values(graph)}


def unused_name(stem: str, taken: set[str]) -> str:
    """`stem`, with a number if it is taken. The result is added to `taken`."""
    name = stem
    number = 0
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def claim_names(graph: ir.Graph, names: Mapping[ir.Value, str]) -> None:
    """Give these values their names, and rename any others that have them."""
    values = list(all_values(graph))
    claimed = set(names.values())
    taken = {name_of(value) for value in values} | claimed
    for value in values:
        if value.name in claimed and names.get(value) != value.name:
            value.name = unused_name(value.name, taken)
    for value, name in names.items():
        value.name = name


def name_nodes(graph: ir.Graph) -> None:
    """Give each node a name of its own. onnxruntime requires that, and its converters select by name."""
    taken: set[str] = set()
    for node in graph.all_nodes():
        node.name = unused_name(node.name or node.op_type, taken)


def module_path(node: ir.Node) -> str:
    """The dotted name of the torch module that the node comes from, as far as the node's name tells."""
    return module_in_name(name_of(node))


def module_in_name(node_name: str) -> str:
    """The module's dotted name in a node's name.

    A container's children repeat its name, so `/layer1/layer1.0/conv1/Conv` gives `layer1.0.conv1`.
    """
    scopes = node_name.split("/")[1:-1]
    pairs = zip_longest(scopes, scopes[1:], fillvalue="")
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def port_of(value: ir.Value) -> Port:
    """The name, dtype and shape of a graph's input or output. An axis without a name is `?`."""
    dtype = "untyped" if value.dtype is None else np.dtype(value.dtype.numpy()).name
    if value.shape is None:
        return Port(name_of(value), dtype, None)
    axes: list[int | str] = []
    for axis in value.shape:
        if isinstance(axis, int):
            axes.append(axis)
        else:
            axes.append(axis.value or "?")
    return Port(name_of(value), dtype, tuple(axes))
