"""Puts other nodes in a node's place. Weights are read one at a time, and rounded when the file is saved."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx.names import all_values, unused_name
from weightsmith.tensors.tensor import Array

T = TypeVar("T")


class Weight:
    """A float32 initializer, seen with its axes in another order if `axes` is given."""

    def __init__(self, value: ir.Value, axes: Sequence[int] | None = None) -> None:
        assert value.const_value is not None
        self.value, self.name, self._tensor = value, value.name or "", value.const_value
        shape = self._tensor.shape.numpy()
        self.axes = tuple(axes or range(len(shape)))
        self.shape = tuple(shape[axis] for axis in self.axes)

    def read(self) -> Array:
        return self._tensor.numpy().transpose(self.axes)

    def require_finite(self, scales: Array) -> None:
        if not np.isfinite(scales).all():
            raise WeightsmithError(
                f"quantize: '{self.name}' holds an infinity or a NaN. Spare it with keep_dtype."
            )


def weight_at(node: ir.Node, position: int, ranks: Sequence[int]) -> ir.Value | None:
    value = node.inputs[position]
    tensor = value.const_value if value is not None and value.is_initializer() else None
    is_usable = tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) in ranks
    return value if is_usable and tensor is not None and tensor.size else None


class Editor:
    """`editor("Add", a, b)` adds a node before the one that is being replaced, and returns its output."""

    node: ir.Node

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._taken = {value.name or "" for value in all_values(model.graph)}
        self._shared: dict[Hashable, Any] = {}

    def replace_each(
        self, spared: set[ir.Node], step: Callable[[ir.Node], Sequence[ir.Value] | None]
    ) -> None:
        """`step` gives the values that stand for a node's outputs, or None to leave it."""
        for node in list(self._model.graph.all_nodes()):
            self.node, graph = node, node.graph
            if node in spared or node.domain or graph is None or (made := step(node)) is None:
                continue
            read = {value for value in node.inputs if value is not None}
            for old, new in zip(node.outputs, made, strict=True):
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(node, safe=True)
            for value in read:
                if value.is_initializer() and not value.uses() and not value.is_graph_output():
                    del value.graph.initializers[value.name or ""]  # type: ignore[union-attr]

    def __call__(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.several(operator, inputs, 1, attributes)[0]

    def several(
        self, operator: str, inputs: Sequence[ir.Value | None], count: int, attributes: Any, domain: str = ""
    ) -> Sequence[ir.Value]:
        name = f"{self.node.name}_{operator}"
        node = ir.node(operator, inputs, attributes, domain=domain, num_outputs=count, name=name)
        for output in node.outputs:
            output.name = unused_name(f"{name}_output", self._taken)
        assert self.node.graph is not None
        self.node.graph.insert_before(self.node, node)
        return node.outputs

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what several nodes share, such as a weight."""
        if key not in self._shared:
            self._shared[key] = make()
        shared: T = self._shared[key]
        return shared

    def constant(self, name: str, array: Any) -> ir.Value:
        return self._register(name, ir.tensor(np.asarray(array)))

    def number(self, value: Any, dtype: Any = np.float32) -> ir.Value:
        name = f"{np.dtype(dtype).name}_{'_'.join(map(str, np.ravel(value)))}"
        return self.once((name, np.shape(value)), lambda: self.constant(name, np.array(value, dtype)))

    def rounded(
        self, weight: Weight, dtype: ir.DataType, shape: Sequence[int], round_: Callable[[Array], Array]
    ) -> ir.Value:
        def compute() -> ir.TensorProtocol:
            return ir.Tensor(np.ascontiguousarray(round_(weight.read())), dtype)

        return self._register(f"{weight.name}_quantized", ir.LazyTensor(compute, dtype, ir.Shape(shape)))

    def _register(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = unused_name(name, self._taken)
        value = ir.Value(
            name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
        )
        value.const_value = tensor
        self._model.graph.register_initializer(value)
        return value

    def product(self, multiply: Callable[[ir.Value, Weight], ir.Value]) -> list[ir.Value] | None:
        """A MatMul or Gemm with a weight, given a way to multiply by a weight of shape (inputs, outputs)."""
        node, given = self.node, self.node.inputs[0]
        if given is None or (weight := weight_at(node, 1, (2,))) is None:
            return None
        if node.attributes.get_int("transA", 0):
            given = self("Transpose", given, perm=[1, 0])
        result = multiply(given, Weight(weight, (1, 0) if node.attributes.get_int("transB", 0) else None))
        if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
            result = self("Mul", result, self.number(alpha))
        if (bias := node.inputs[2] if len(node.inputs) > 2 else None) is not None:
            beta = node.attributes.get_float("beta", 1.0)
            result = self("Add", result, bias if beta == 1 else self("Mul", bias, self.number(beta)))
        return [result]
