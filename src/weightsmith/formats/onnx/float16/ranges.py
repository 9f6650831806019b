"""Measuring the peak of each value in a graph: its largest finite magnitude over the samples.

A copy of the file is run in float32, whatever types the file declares. The maxima are taken inside that
graph, so memory doesn't grow with the number of samples.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from weightsmith.checks.inputs import TestInputs
from weightsmith.checks.samples import FEW_SAMPLES, MANY_SAMPLES, SHORTEST_STREAM, Sampling
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.editing import StatefulEdit
from weightsmith.formats.onnx.float16.underflow import tiny_values
from weightsmith.formats.onnx.graph import inputs_of, name_of, with_inner_nodes
from weightsmith.formats.onnx.random_ops import random_nodes, set_seed
from weightsmith.formats.onnx.rounding import compute_in_float32
from weightsmith.formats.onnx.runtime import make_feed, open_edited
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.models.inputs import Tensors

FLOAT16_MAX = 65504.0
# The least value that rounds to infinity in float16.
FLOAT16_OVERFLOW = 65520.0

_FLOAT16 = ir.DataType.FLOAT16
_FLOAT32 = ir.DataType.FLOAT
# If a peak is above this, a rare sample may overflow, so many more samples are run.
_NEAR_OVERFLOW = FLOAT16_MAX / 64
# The least magnitude of a mask's constant. Code writes -1e9 or finfo.min where it means minus infinity, and
# in a float16 file that has been clamped.
_LEAST_MASK_CONSTANT = {_FLOAT32: 1e8, _FLOAT16: FLOAT16_MAX * 0.9}
# In a value that may hold a mask, magnitudes from this one on are the mask's, and don't count.
_LEAST_MASKED_VALUE = {_FLOAT32: 1e8, _FLOAT16: FLOAT16_MAX / 2}
# Through these, a mask's huge numbers get to the softmax that they are meant for.
_MASK_PRESERVING_OPERATORS = {
    "Add", "Sub", "Mul", "Div", "Neg", "Where", "Min", "Max", "Cast", "CastLike", "Identity", "Expand",
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Concat", "Pad",
    "Trilu", "ScatterND", "ScatterElements", "LogSoftmax", "Tile",
}  # fmt: skip


def measure_peaks(path: Path, inputs: TestInputs) -> dict[str, float]:
    """The peak of each float32 value of the file, by its name.

    The file is run at the recipe's sizes, and on samples spread over the recipe's data.
    """
    model = inputs.model
    meter = _PeakMeter(path, _FLOAT32, model.spec.threads)
    samples = SHORTEST_STREAM if model.spec.feeds else FEW_SAMPLES
    meter.run(case.inputs for case in [*inputs.usual, *inputs.other_sizes.long])
    if not (model.inputs.data or model.spec.feeds or inputs.feeders):
        return meter.peaks
    meter.run(case.inputs for case in inputs.sample_inputs(Sampling(samples)))
    if max(meter.peaks.values(), default=0) > _NEAR_OVERFLOW:
        meter.run(case.inputs for case in inputs.sample_inputs(Sampling(MANY_SAMPLES)))
    return meter.peaks


def locate_range_fault(path: Path, inputs: Tensors, threads: int) -> str:
    """A sentence that names the first float16 value to overflow or underflow on these inputs, if any does."""
    meter = _PeakMeter(path, _FLOAT16, threads)
    meter.run([inputs])
    for name, peak in meter.peaks.items():
        if peak >= FLOAT16_OVERFLOW:
            return (
                f"It overflows where it really runs in float16, as on a GPU: '{name}' reaches {peak:.3g}, "
                f"and float16's largest is {FLOAT16_MAX:g}."
            )
    tiny = tiny_values(meter.peaks, headroom=1)
    for name, peak in meter.peaks.items():
        if name in tiny:
            return (
                f"It underflows where it really runs in float16, as on a GPU: '{name}' is at most {peak:.3g}."
            )
    return ""


class _PeakMeter:
    """Runs an edited copy of a file, and keeps the peaks so far."""

    def __init__(self, path: Path, dtype: ir.DataType, threads: int) -> None:
        model = files.load_copy(path)
        graph = model.graph
        dtypes = files.infer_dtypes(path)
        self._input_names = [name_of(value) for value in graph.inputs if dtypes.get(name_of(value)) == dtype]
        self._computed_names = [name for name in _computed_names(graph) if dtypes.get(name) == dtype]
        self.peaks = dict.fromkeys([*self._input_names, *self._computed_names], 0.0)

        masked = _masked_values(model)
        multiply_without_transposing(model)
        compute_in_float32(graph)
        _seed_random_nodes(graph)
        _OutputPeaks(graph, self._computed_names, masked, _LEAST_MASKED_VALUE[dtype]).apply()
        self._session = open_edited(model, path.parent, threads)

    def run(self, batches: Iterable[Tensors]) -> None:
        """Run the graph on each batch, and raise the peaks."""
        peaks_output = self._session.get_outputs()[-1].name
        for inputs in batches:
            feed = make_feed(self._session, inputs.values())
            peaks = {
                name: np.abs(np.nan_to_num(feed[name], posinf=0, neginf=0)).max(initial=0)
                for name in self._input_names
            }
            # If the graph can't take an input, the comparison of outputs says so, and says why.
            with suppress(Exception):
                (computed,) = self._session.run([peaks_output], feed)
                peaks.update(zip(self._computed_names, computed, strict=False))
            for name, peak in peaks.items():
                self.peaks[name] = max(self.peaks[name], float(peak))


def _computed_names(graph: ir.Graph) -> list[str]:
    """The names of the values that are not constants, in the order in which they are computed."""
    names = []
    for outer_node in graph:
        for node in with_inner_nodes(outer_node):
            # A tied embedding's transpose is a weight too, and measuring it would take another copy.
            is_weight = node.op_type == "Transpose" and inputs_of(node)[0].name in graph.initializers
            if node.op_type != "Constant" and not is_weight:
                names += [value.name for value in node.outputs if value.name]
    # Sibling subgraphs may use one name twice.
    return list(dict.fromkeys(names))


def _masked_values(model: ir.Model) -> set[str]:
    """The names of the values that may hold a mask's huge or infinite numbers."""
    names = {name_of(value) for value, tensor in files.initializers(model) if _is_mask(tensor)}
    for node in model.graph.all_nodes():
        if node.op_type in ("Constant", "ConstantOfShape"):
            tensor = node.attributes.get_tensor("value")
            is_masked = tensor is not None and _is_mask(tensor)
        else:
            reads_mask = any(value.name in names for value in inputs_of(node))
            is_masked = reads_mask and node.op_type in _MASK_PRESERVING_OPERATORS
        if is_masked:
            names.update(name_of(value) for value in node.outputs)
    return names


def _is_mask(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype not in _LEAST_MASK_CONSTANT:
        return False
    array = tensor.numpy()
    # A large weight's first elements are enough to show that it has more than two values.
    if array.size == 0 or len(np.unique(array.flat[:256])) > 2:
        return False
    return bool(np.abs(array).max() >= np.float32(_LEAST_MASK_CONSTANT[tensor.dtype]))


def _seed_random_nodes(graph: ir.Graph) -> None:
    """Make the measurement repeatable. A graph in the middle of the passes has its seeds already."""
    for seed, node in enumerate(random_nodes(graph), 1):
        if "seed" not in node.attributes:
            set_seed(node, seed)


class _OutputPeaks(StatefulEdit):
    """Adds an output that holds the peak of each named value, in order. That vector is the state."""

    def __init__(self, graph: ir.Graph, names: list[str], masked: set[str], least_masked: float) -> None:
        zeros = np.zeros(max(len(names), 1), np.float32)
        super().__init__(graph, zeros)
        self._zeros = self.editor.constant("weightsmith_zeros", zeros)
        self._flat_shape = self.editor.literal([-1], np.int64)
        self._indices = {name: index for index, name in enumerate(names)}
        self._masked = masked
        self._least_masked = least_masked
        # Each graph's peaks by their index in the vector. They are merged into it at the graph's end.
        self._peaks: dict[ir.Graph, dict[int, ir.Value]] = defaultdict(dict)

    def visit(self, node: ir.Node, state: ir.Value) -> ir.Value:
        op = self.editor.op
        for value in node.outputs:
            if value.name not in self._indices:
                continue
            magnitudes = op("Abs", value)
            if value.name in self._masked:
                magnitudes = self._zero_from(self._least_masked, magnitudes)
            peak = op("ReduceMax", op("Reshape", magnitudes, self._flat_shape))
            self._peaks[self.editor.graph][self._indices[name_of(value)]] = peak
        return state

    def finish_graph(self, state: ir.Value) -> ir.Value:
        peaks = self._peaks.pop(self.editor.graph, None)
        if not peaks:
            return state
        op = self.editor.op
        finite_peaks = self._zero_from(np.inf, op("Concat", *peaks.values(), axis=0))
        indices = self.editor.constant("weightsmith_indices", np.array(list(peaks), np.int64))
        return op("Max", state, op("ScatterElements", self._zeros, indices, finite_peaks))

    def _zero_from(self, limit: float, values: ir.Value) -> ir.Value:
        """The values, with zero for those that are NaN or not below `limit`."""
        editor = self.editor
        return editor.op("Where", editor.op("Less", values, editor.literal(limit)), values, editor.literal(0))
