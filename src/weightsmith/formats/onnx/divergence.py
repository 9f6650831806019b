"""Finding the first module at which a graph's values diverge from the model's.

Names don't survive every exporter and pass, so values are matched instead: a module's output is correct if
some value of the graph equals it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from weightsmith.checks.random_ops import random_ops_of
from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.graph import name_of
from weightsmith.formats.onnx.random_ops import add_draw_inputs
from weightsmith.formats.onnx.runtime import inputs_with_draws, make_feed, open_edited, run_by_name
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.models.analysis.module_calls import ModuleCall, following_modules
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import flatten
from weightsmith.models.runner import ModelRunner
from weightsmith.tensors.tensor import Array

_SAMPLED_ELEMENTS = 4096
# A tighter tolerance would blame rounding on the first layer.
_LEAST_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _TensorSample:
    """A tensor's size and some of its elements, which are enough to recognize it."""

    size: int
    values: Array

    @classmethod
    def of(cls, array: Array) -> "_TensorSample":
        indices = np.linspace(0, array.size - 1, min(array.size, _SAMPLED_ELEMENTS)).astype(np.int64)
        values = array.reshape(-1)[indices].astype(np.float64)
        return cls(array.size, np.nan_to_num(values, nan=1e9, posinf=1e9, neginf=-1e9))

    def matches(self, other: "_TensorSample", tolerance: float) -> bool:
        if self.size != other.size:
            return False
        return bool(np.linalg.norm(self.values - other.values) <= tolerance * np.linalg.norm(self.values))


@dataclass(eq=False)
class _RecordedCall:
    """A module's call that has returned, with the calls that it made."""

    name: str
    # The module as messages name it.
    label: str
    # The first float tensor among its arguments, and in its result. The others are masks, caches and the
    # like, which are often folded away.
    argument: _TensorSample | None
    result: _TensorSample | None = None
    children: list["_RecordedCall"] = field(default_factory=list)


class _GraphSamples:
    """Samples of a graph's values, among which to look for the model's."""

    def __init__(self, arrays: Iterable[Array], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_size: dict[int, list[_TensorSample]] = defaultdict(list)
        for array in arrays:
            self._by_size[array.size].append(_TensorSample.of(array))

    def __contains__(self, sample: _TensorSample | None) -> bool:
        """None stands for no float tensor at all, which can't be wrong."""
        if sample is None:
            return True
        return any(sample.matches(value, self._tolerance) for value in self._by_size[sample.size])


def locate_divergence(model: ModelRunner, path: Path, inputs: Tensors, tolerance: float) -> str:
    """A sentence that names the first module that differs, or nothing if the graph can't be run."""
    try:
        graph = _GraphSamples(graph_values(path, model, inputs).values(), max(tolerance, _LEAST_TOLERANCE))
    except (WeightsmithError, OSError):
        return ""
    return _locate_in(_record_calls(model, inputs), graph)


def graph_values(path: Path, model: ModelRunner, inputs: Tensors) -> dict[str, Array]:
    """Run the file, and return every float value of its main graph by name."""
    edited = files.load_copy(path)
    graph = edited.graph
    tied_tables = multiply_without_transposing(edited)
    # Replaying adds values of its own, which are of no interest.
    names = {name_of(value) for node in graph for value in node.outputs if value.name}
    tensors = list(inputs.values())
    if random_ops_of(model).is_drawn:
        add_draw_inputs(graph, files.infer_dtypes(path))
        tensors = inputs_with_draws(model, inputs)
    for node in graph:
        for value in node.outputs:
            if value.name in names and not value.is_graph_output():
                graph.outputs.append(value)

    session = open_edited(edited, path.parent, model.spec.threads)
    feed = make_feed(session, tensors)
    try:
        values = feed | run_by_name(session, feed)
    except Exception as error:
        raise WeightsmithError(str(error)) from error
    for name, table in tied_tables.items():
        values[name] = table.numpy().T
    return {name: value for name, value in values.items() if _is_float_array(value)}


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _locate_in(call: _RecordedCall, graph: _GraphSamples) -> str:
    """Name the place inside a call whose result is wrong."""
    for child in call.children:
        if child.result in graph or _is_fused(child, call.children, graph):
            continue
        if child.argument in graph:
            return _locate_in(child, graph)
        return f"They part in the code of {call.label}, before it calls '{child.name}'."
    if call.children:
        return f"They part in the code of {call.label}, outside its submodules."
    return f"They first part at {call.label}."


def _is_fused(call: _RecordedCall, siblings: list[_RecordedCall], graph: _GraphSamples) -> bool:
    """Whether a later module turns this one's result into a correct one, as a folded BatchNorm does."""
    for later in siblings[siblings.index(call) + 1 :]:
        if later.argument and call.result and later.argument.matches(call.result, tolerance=0):
            return later.result in graph or _is_fused(later, siblings, graph)
    return False


def _record_calls(model: ModelRunner, inputs: Tensors) -> _RecordedCall:
    """Run the model, and return the tree of its modules' calls."""
    root = _RecordedCall("", str(ModuleCall("", model.module)), argument=None)
    open_calls = [root]

    def on_enter(call: ModuleCall) -> None:
        recorded = _RecordedCall(call.name, str(call), _first_float_tensor((call.args, call.kwargs)))
        open_calls[-1].children.append(recorded)
        open_calls.append(recorded)

    def on_leave(call: ModuleCall, result: Any) -> None:
        open_calls.pop().result = _first_float_tensor(result)

    with following_modules(model.module, on_enter, on_leave):
        model.run(inputs)
    return root


def _first_float_tensor(structure: Any) -> _TensorSample | None:
    for _, tensor in flatten(structure):
        if tensor.is_floating_point() and tensor.numel():
            return _TensorSample.of(tensor.detach().float().numpy())
    return None
