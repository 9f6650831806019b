"""Adding and replacing nodes in an onnx-ir graph, in subgraphs too. No weight is read for that.

The quantizers edit the artifact with it. The checks edit a copy, to measure the values inside the graph or
to feed it random numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from weightsmith.formats.onnx.graph import (
    graph_of,
    inputs_of,
    name_of,
    subgraphs_of,
    unused_name,
    value_names,
)
from weightsmith.tensors.tensor import Array

T = TypeVar("T")


class GraphEditor:
    """Adds nodes at a cursor. `editor.op("Add", a, b)` adds one, and returns its output."""

    def __init__(self, main_graph: ir.Graph) -> None:
        self.main_graph = main_graph
        # The cursor is in this graph: before one node, after another, or with neither at the end.
        self.graph = main_graph
        self._next_node: ir.Node | None = None
        self._previous_node: ir.Node | None = None
        # The names of new nodes and their outputs start with this.
        self._prefix = "weightsmith"
        self._taken = value_names(main_graph)
        self._node_names = {name_of(node) for node in main_graph.all_nodes()}
        self._shared: dict[Hashable, Any] = {}

    def move_before(self, node: ir.Node) -> None:
        """Put the cursor before this node. New nodes are named after it."""
        self.move_to_end(graph_of(node))
        self._next_node = node
        self._prefix = name_of(node)

    def move_after(self, node: ir.Node) -> None:
        """Put the cursor after this node. New nodes are named after it."""
        self.move_to_end(graph_of(node))
        self._previous_node = node
        self._prefix = name_of(node)

    def move_to_end(self, graph: ir.Graph) -> None:
        """Put the cursor after the last node of a graph or subgraph."""
        self.graph = graph
        self._next_node = None
        self._previous_node = None
        self._prefix = "weightsmith"

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node that has one output, and return that."""
        return self.add_node(operator, inputs, attributes).outputs[0]

    def add_node(
        self,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        num_outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        """Add a node at the cursor. It and its outputs get unused names."""
        stem = f"{self._prefix}_{operator}"
        name = unused_name(stem, self._node_names)
        outputs = [self.new_value(f"{stem}_output") for _ in range(num_outputs)]
        node = ir.node(operator, inputs, attributes, domain=domain, outputs=outputs, name=name)
        if self._next_node is not None:
            self.graph.insert_before(self._next_node, node)
        elif self._previous_node is not None:
            self.graph.insert_after(self._previous_node, node)
            self._previous_node = node
        else:
            self.graph.append(node)
        return node

    def new_value(self, stem: str) -> ir.Value:
        """A value with an unused name, which is in no graph yet."""
        return ir.Value(name=unused_name(stem, self._taken))

    def replace(self, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        """Remove a node, and the initializers that only it reads. `outputs` take the place of its own."""
        inputs = set(inputs_of(node))
        for old, new in zip(node.outputs, outputs, strict=True):
            new.name = old.name
            new.type = old.type
            new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph_of(node).remove(node, safe=True)
        for value in inputs:
            _remove_if_unused(value)

    def replace_input(self, node: ir.Node, old: ir.Value, new: ir.Value) -> None:
        """Have a node read `new` wherever it reads `old`. An initializer that no other reads is removed."""
        for position, value in enumerate(node.inputs):
            if value is old:
                node.replace_input_with(position, new)
        _remove_if_unused(old)

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """Add an initializer to the main graph, where subgraphs can read it too."""
        value = self.new_value(name)
        tensor.name = value.name
        value.type = ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        value.const_value = tensor
        self.main_graph.register_initializer(value)
        return value

    def constant(self, name: str, array: Any) -> ir.Value:
        """Add an initializer that holds this array."""
        return self.initializer(name, ir.tensor(np.asarray(array)))

    def literal(self, numbers: Any, dtype: Any = np.float32) -> ir.Value:
        """The initializer for a number or a short list. It is named after them, and added only once."""
        name = f"{np.dtype(dtype).name}_{'_'.join(map(str, np.ravel(numbers)))}"
        return self.shared((name, np.shape(numbers)), lambda: self.constant(name, np.array(numbers, dtype)))

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which is called once for each key. It is for what several nodes read."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result


def _remove_if_unused(value: ir.Value) -> None:
    if value.is_initializer() and not value.uses() and not value.is_graph_output():
        del graph_of(value).initializers[name_of(value)]


class StatefulEdit(ABC):
    """An edit that passes a state tensor from node to node, through branches and loops.

    A subclass gives `visit`, which may add nodes that update the state. The final state becomes the main
    graph's last output.
    """

    def __init__(self, graph: ir.Graph, initial_state: Array) -> None:
        self.editor = GraphEditor(graph)
        self._initial_state = self.editor.constant("weightsmith_initial_state", initial_state)

    def apply(self) -> None:
        """Visit each node that the graph has, in the order in which they run."""
        graph = self.editor.main_graph
        graph.outputs.append(self._visit_graph(graph, self._initial_state))

    @abstractmethod
    def visit(self, node: ir.Node, state: ir.Value) -> ir.Value:
        """Return the state after this node. The editor's cursor is right after the node."""

    def finish_graph(self, state: ir.Value) -> ir.Value:
        """Return the final state of `editor.graph`, a graph or subgraph. The cursor is at its end."""
        return state

    def _visit_graph(self, graph: ir.Graph, state: ir.Value) -> ir.Value:
        for node in list(graph):
            if node.op_type == "If":
                node, state = self._visit_branches(node, state)
            elif node.op_type == "Loop":
                node, state = self._visit_loop(node, state)
            self.editor.move_after(node)
            state = self.visit(node, state)
        self.editor.move_to_end(graph)
        # A subgraph can't return a value of an outer graph as it is.
        return self._declare_state(self.editor.op("Identity", self.finish_graph(state)))

    def _visit_branches(self, node: ir.Node, state: ir.Value) -> tuple[ir.Node, ir.Value]:
        for branch in subgraphs_of(node):
            branch.outputs.append(self._visit_graph(branch, state))
        return self._with_state_output(node, node.inputs, position=len(node.outputs))

    def _visit_loop(self, node: ir.Node, state: ir.Value) -> tuple[ir.Node, ir.Value]:
        """Make the state the last of the loop-carried values, which come before the scan outputs."""
        (body,) = subgraphs_of(node)
        # The first two inputs are the trip count and the condition.
        carried = len(node.inputs) - 2
        body_state = self._declare_state(self.editor.new_value("weightsmith_state"))
        body.inputs.append(body_state)
        # The body's first output is the condition.
        body.outputs.insert(1 + carried, self._visit_graph(body, body_state))
        return self._with_state_output(node, [*node.inputs, state], position=carried)

    def _with_state_output(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], position: int
    ) -> tuple[ir.Node, ir.Value]:
        """Replace the node by one that has a further output at `position`. Returns both."""
        self.editor.move_before(node)
        new_node = self.editor.add_node(node.op_type, inputs, node.attributes, len(node.outputs) + 1)
        outputs = list(new_node.outputs)
        state = outputs.pop(position)
        self.editor.replace(node, outputs)
        return new_node, state

    def _declare_state(self, value: ir.Value) -> ir.Value:
        """Give the state's type and shape to an input or output of a graph, which must have them."""
        value.type = self._initial_state.type
        value.shape = self._initial_state.shape
        return value
