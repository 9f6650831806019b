"""The largest magnitude of each value in a graph, computed in float32 whatever types the file declares.

The maxima are taken inside the graph, so memory doesn't grow with the number of samples.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto, TensorProto, helper, numpy_helper

from weightsmith.checks.cases import Cases
from weightsmith.checks.inputs import Trials
from weightsmith.checks.samples import FEW_SAMPLES, MANY_SAMPLES, sample_cases
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.random_ops import is_random
from weightsmith.formats.onnx.rewriting import (
    Nodes,
    all_graphs,
    all_nodes,
    attributes,
    carry,
    subgraphs,
    value_types,
)
from weightsmith.formats.onnx.runtime import feed, open_copy
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.models.inputs import Tensors

LARGEST = 65504.0
# Where a value comes this near to the largest, a rare sample may pass it, so many more are run.
_NEAR = LARGEST / 64
# Code writes -1e9 or finfo.min where it means minus infinity. In float16 that has become the largest.
_LEAST_MASK: dict[int, float] = {TensorProto.FLOAT: 1e8, TensorProto.FLOAT16: LARGEST * 0.9}
# Through these, a mask's huge numbers get to the softmax that they are meant for.
_PASS_MASKS = {
    "Add", "Sub", "Mul", "Div", "Neg", "Where", "Min", "Max", "Cast", "CastLike", "Identity", "Expand",
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Concat", "Pad",
    "Trilu", "ScatterND", "ScatterElements", "LogSoftmax", "Tile",
}  # fmt: skip


class Ranges:
    def __init__(self, path: Path, dtype: int, threads: int) -> None:
        """Watches the values that the file declares as `dtype`."""
        model = files.outline(path)
        types = value_types(model)
        weights = {tensor.name for tensor in model.graph.initializer}
        # A tied embedding's transpose is a weight too, and measuring it would take another copy.
        made = [
            name
            for node in all_nodes(model.graph)
            if node.op_type != "Constant" and not (node.op_type == "Transpose" and node.input[0] in weights)
            for name in node.output
        ]
        self._names = list(dict.fromkeys(name for name in made if name and types.get(name) == dtype))
        self._inputs = [value.name for value in model.graph.input if types.get(value.name) == dtype]
        self.peaks: dict[str, float] = dict.fromkeys([*self._inputs, *self._names], 0.0)
        masked = _masked(model.graph, path.parent)
        multiply_without_transposing(model)
        _compute_in_float32(model.graph)
        _watch(
            model.graph,
            self._names,
            masked,
            _LEAST_MASK[dtype] if dtype == TensorProto.FLOAT else LARGEST / 2,
        )
        self._session = open_copy(model, path.parent, threads)

    def measure(self, trials: Trials, least: int = 0) -> dict[str, float]:
        """On the recipe's sizes and on samples spread over its data, `least` of them or more."""
        model, most = trials.model, max(FEW_SAMPLES, least)
        self._run(_inputs(trials, most))
        if model.data and most < MANY_SAMPLES and max(self.peaks.values(), default=0) > _NEAR:
            self._run(case.inputs for case in sample_cases(model, MANY_SAMPLES, trials.varied))
        return self.peaks

    def _run(self, batches: Iterable[Tensors]) -> None:
        last = self._session.get_outputs()[-1].name
        for inputs in batches:
            given = {
                name: array.astype(np.float32) if array.dtype == np.float16 else array
                for name, array in feed(self._session, list(inputs.values())).items()
            }
            found = {
                name: np.abs(np.nan_to_num(given[name], posinf=0, neginf=0)).max(initial=0)
                for name in self._inputs
            }
            # If the graph can't take an input, the comparison of outputs says so, and says why.
            with suppress(Exception):
                found |= dict(zip(self._names, self._session.run([last], given)[0], strict=False))
            for name, peak in found.items():
                self.peaks[name] = max(self.peaks[name], float(peak))


def _inputs(trials: Trials, most: int) -> Iterator[Tensors]:
    model = trials.model
    cases = [*trials.usual], sample_cases(model, most, trials.varied) if model.data else ()
    for each in cases:
        if model.spec.feeds:
            # These go on from the model's own state, which can grow from step to step.
            steps = Cases(model, trials.varied)
            steps.add(each)
            yield from (case.inputs for case, _ in steps)
        else:
            yield from (case.inputs for case in each)


def _masked(graph: onnx.GraphProto, folder: Path) -> set[str]:
    """The values that may hold a mask's huge or infinite numbers."""
    tensors = [(tensor.name, tensor) for each in all_graphs(graph) for tensor in each.initializer]
    for node in all_nodes(graph):
        if node.op_type in ("Constant", "ConstantOfShape") and "value" in attributes(node):
            tensors.append((node.output[0], attributes(node)["value"]))
    names = {name for name, tensor in tensors if _is_mask(tensor, folder)}
    for node in all_nodes(graph):
        if node.op_type in _PASS_MASKS and names.intersection(node.input):
            names.update(node.output)
    return names


def _is_mask(tensor: TensorProto, folder: Path) -> bool:
    if tensor.data_type not in _LEAST_MASK:
        return False
    array = ir.serde.deserialize_tensor(tensor, folder).numpy()
    # Looking at a large weight's first rows is enough to know that it has more than two values.
    if not array.size or len(np.unique(array.flat[:256])) > 2:
        return False
    return bool(np.abs(array).max() >= np.float32(_LEAST_MASK[tensor.data_type]))


def _compute_in_float32(top: onnx.GraphProto) -> None:
    """onnxruntime would otherwise choose for each node, by the kernels that it has for this CPU."""
    for graph in list(all_graphs(top)):
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            for kind in (value.type.tensor_type, value.type.sequence_type.elem_type.tensor_type):
                if kind.elem_type == TensorProto.FLOAT16:
                    kind.elem_type = TensorProto.FLOAT
        for node in graph.node:
            for each in node.attribute:
                if each.name in ("to", "dtype") and each.i == TensorProto.FLOAT16:
                    each.i = TensorProto.FLOAT
                elif each.t.data_type == TensorProto.FLOAT16:
                    each.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each.t).astype(np.float32)))
        _widen_weights(graph)
    for seed, node in enumerate(filter(is_random, all_nodes(top)), 1):
        if "seed" not in attributes(node):
            node.attribute.append(
                helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )


def _widen_weights(graph: onnx.GraphProto) -> None:
    """Each just before it is first read, so that they are not all in memory at once."""
    first: dict[str, int] = {}
    for place, node in enumerate(graph.node):
        for reader in (node, *(each for inner in subgraphs(node) for each in all_nodes(inner))):
            first |= {name: place for name in reader.input if name not in first}
    halves = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT16]
    for tensor in sorted(halves, key=lambda tensor: -first.get(tensor.name, 0)):
        name, tensor.name = tensor.name, f"weightsmith_half_{tensor.name}"
        graph.node.insert(
            first.get(name, 0), helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
        )


def _watch(graph: onnx.GraphProto, names: list[str], masked: set[str], least_mask: float) -> None:
    """Add an output that holds the largest finite magnitude of each of these values."""
    places = {name: index for index, name in enumerate(names)}
    waiting: dict[Nodes, dict[int, str]] = defaultdict(dict)

    def below(add: Nodes, values: str, limit: float) -> str:
        return add("Where", add("Less", values, add.constant(limit)), values, add.constant(0))

    def step(add: Nodes, node: NodeProto, peaks: str) -> str:
        add.made.append(node)
        for name in filter(places.__contains__, node.output):
            magnitudes = add("Abs", name)
            magnitudes = below(add, magnitudes, least_mask) if name in masked else magnitudes
            flat = add("Reshape", magnitudes, add.constant([-1], np.int64))
            waiting[add][places[name]] = add("ReduceMax", flat)
        return peaks

    def finish(add: Nodes, peaks: str) -> str:
        if not (found := waiting.pop(add, None)):
            return peaks
        finite = below(add, add("Concat", *found.values(), axis=0), np.inf)
        spread = add("ScatterElements", add.constant(zeros), add.constant(list(found), np.int64), finite)
        return add("Max", peaks, spread)

    zeros = np.zeros(max(len(names), 1), np.float32)
    carry(graph, zeros, step, finish)
