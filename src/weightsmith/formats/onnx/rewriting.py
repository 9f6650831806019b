"""Adds nodes to a copy of a file, in subgraphs too, to look inside it or to give it its noise."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

ONNXRUNTIME_DOMAIN = "com.microsoft"


class Nodes:
    """Collects one graph's nodes. `nodes("Add", a, b)` adds one, and returns the name of its output."""

    def __init__(self, names: Iterator[int]) -> None:
        self.made: list[NodeProto] = []
        self._names = names

    def name(self) -> str:
        return f"weightsmith_{next(self._names)}"

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        return self("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def __call__(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.name()
        self.made.append(helper.make_node(operator, inputs, [output], **attributes))
        return output


# Puts the node, or what takes its place, into `Nodes`. It is given the state and returns the next one.
Step = Callable[[Nodes, NodeProto, str], str]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """In the order in which they run."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_nodes(inner)
        yield node


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def value_types(model: onnx.ModelProto) -> dict[str, int]:
    """The element type of each tensor, as far as it can be inferred."""
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    # Without the weights, which inference would copy twice.
    for part in ("node", "input", "output", "value_info"):
        getattr(light.graph, part).extend(getattr(model.graph, part))
    for tensor in model.graph.initializer:
        light.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    types: dict[str, int] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(light).graph):
        types |= {
            v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)
        }
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def carry(
    graph: GraphProto,
    start: Any,
    step: Step,
    finish: Callable[[Nodes, str], str] = lambda nodes, state: state,
) -> None:
    """Pass a tensor from node to node, through branches and loops. It becomes the graph's last output.

    `finish` is a last step in each graph.
    """
    names, first = count(), np.asarray(start)
    kind = helper.np_dtype_to_tensor_dtype(first.dtype)

    def described(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, first.shape)

    def through(graph: GraphProto, state: str | None) -> onnx.ValueInfoProto:
        nodes = Nodes(names)
        state = state or nodes.constant(first, first.dtype)
        for node in graph.node:
            if node.op_type == "If":
                for branch in subgraphs(node):
                    branch.output.append(through(branch, state))
                node.output.append(state := nodes.name())
            elif node.op_type == "Loop":
                (body,), carried = subgraphs(node), len(node.input) - 2
                body.input.append(described(nodes.name()))
                body.output.insert(1 + carried, through(body, body.input[-1].name))
                node.input.append(state)
                node.output.insert(carried, state := nodes.name())
            state = step(nodes, node, state)
        last = nodes("Identity", finish(nodes, state))
        del graph.node[:]
        graph.node.extend(nodes.made)
        return described(last)

    graph.output.append(through(graph, None))
