"""Finding the nodes that must stay in float32: those out of float16's range, and those the model casts up.

An export can't show the second kind. In float32, `x.float()` and `x.to(y.dtype)` both do nothing, and may be
gone. So the model is run as if in float16, and what it computes in float32 is found in the graph by value.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.checks.inputs import TestInputs
from weightsmith.errors import WeightsmithError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.divergence import graph_values
from weightsmith.formats.onnx.float16.ranges import FLOAT16_MAX, measure_peaks
from weightsmith.formats.onnx.float16.underflow import nodes_with_tiny_constants, tiny_values
from weightsmith.formats.onnx.graph import inputs_of, name_of, subgraphs_of
from weightsmith.models.analysis.float16 import InHalf, Width
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.tensors.tensor import Array

# A value must fit in float16 this many times, since other inputs may give larger or smaller ones.
_HEADROOM = 4
# These square their input, and not every runtime does that in float32.
_SQUARING_OPERATORS = {
    "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization",
    "LpNormalization", "MeanVarianceNormalization", "ReduceL2",
}  # fmt: skip
_CAST_METHODS = {"float", "to", "type", "type_as"}
# Two tensors count as the same if this many of their elements agree within this relative error.
_SAMPLED_ELEMENTS = 64
_TOLERANCE = 2e-4
# The most nodes in a row that one call of torch becomes.
_MOST_NODES_PER_CALL = 8


@dataclass(frozen=True)
class Float32Needs:
    """The nodes that must stay in float32, by the reason."""

    overflow: set[ir.Node] = field(default_factory=set)
    underflow: set[ir.Node] = field(default_factory=set)
    cast_up: set[ir.Node] = field(default_factory=set)


def nodes_needing_float32(
    model: ir.Model, inputs: TestInputs, torch_model: AbstractContextManager[ModelRunner], path: Path
) -> Float32Needs:
    """Save the float32 model at `path`, and run it. `torch_model` gives the model with the same weights."""
    files.save(model, path)
    peaks = measure_peaks(path, inputs)
    with torch_model as runner:
        cast_up = _cast_up_nodes(model.graph, path, runner)
    return Float32Needs(
        overflow=_overflowing_nodes(model.graph, peaks),
        underflow=_underflowing_nodes(model.graph, peaks),
        cast_up=cast_up,
    )


def _overflowing_nodes(graph: ir.Graph, peaks: Mapping[str, float]) -> set[ir.Node]:
    """The nodes that read or give a value that is too large, or that square one that is."""
    too_large = {name for name, peak in peaks.items() if peak * _HEADROOM > FLOAT16_MAX}
    nodes = _nodes_touching(graph, too_large)
    for node in graph.all_nodes():
        if node.op_type in _SQUARING_OPERATORS:
            peak = peaks.get(name_of(inputs_of(node)[0]), 0)
            if peak**2 > FLOAT16_MAX:
                nodes.add(node)
    return nodes


def _underflowing_nodes(graph: ir.Graph, peaks: Mapping[str, float]) -> set[ir.Node]:
    """The nodes that read or give a value that is too small, or that depend on a constant that is."""
    tiny = tiny_values(peaks, _HEADROOM)
    return _nodes_touching(graph, tiny) | nodes_with_tiny_constants(graph, tiny)


def _nodes_touching(graph: ir.Graph, names: set[str]) -> set[ir.Node]:
    """The nodes that read or give one of these values, and the branches and loops that pass one on."""
    names = set(names)
    nodes = set()
    for node in graph.all_nodes():
        subgraphs = subgraphs_of(node)
        values = [*inputs_of(node), *node.outputs]
        for subgraph in subgraphs:
            values.extend(subgraph.outputs)
        if any(value.name in names for value in values):
            nodes.add(node)
            # After its counter and condition, a loop's body gets what the loop or the last round gave it.
            for subgraph in subgraphs:
                names.update(name_of(value) for value in subgraph.inputs[2:])
    return nodes


class _TensorSet:
    """A set of tensors, which knows each by its size and a sample of its elements."""

    def __init__(self) -> None:
        self._samples_by_size: dict[int, list[Array]] = defaultdict(list)

    def __bool__(self) -> bool:
        return any(self._samples_by_size.values())

    def __contains__(self, array: Array) -> bool:
        known = self._samples_by_size[array.size]
        if not known:
            return False
        sample = _sample_of(array)
        distances = np.linalg.norm(np.array(known) - sample, axis=1)
        return bool((distances <= _TOLERANCE * np.linalg.norm(sample)).any())

    def add(self, array: Array) -> None:
        self._samples_by_size[array.size].append(_sample_of(array))


def _sample_of(array: Array) -> Array:
    indices = np.random.default_rng(0).integers(array.size, size=_SAMPLED_ELEMENTS)
    values = np.nan_to_num(array.flat[indices].astype(np.float64))
    # A mask holds float16's least number in the model, and float32's in the graph, so it is left out.
    values[values < -0.9 * FLOAT16_MAX] = 0
    return values


def _cast_up_nodes(graph: ir.Graph, path: Path, model: ModelRunner) -> set[ir.Node]:
    """The nodes whose results the model computes in float32 when it is in float16. `path` has the graph."""
    inputs = model.example().inputs
    cast_up, others = _record_results(model, inputs)
    if not cast_up:
        return set()
    try:
        values = graph_values(path, model, inputs)
    except WeightsmithError:
        # The comparison of outputs reports a graph that can't be run.
        return set()

    cast_up_names = {name for name, array in values.items() if array.size and array in cast_up}
    other_names = {
        name for name, array in values.items() if array.size and name not in cast_up_names and array in others
    }
    nodes = {node for node in graph if any(value.name in cast_up_names for value in node.outputs)}
    return _with_hidden_steps(nodes, seen_in_torch=cast_up_names | other_names)


def _record_results(model: ModelRunner, inputs: Tensors) -> tuple[_TensorSet, _TensorSet]:
    """Run the model as if in float16. Returns the results that it has cast up, and all the others."""
    cast_up = _TensorSet()
    others = _TensorSet()

    def record(function: str, arguments: list[Any], result: torch.Tensor, width: Width) -> torch.Tensor:
        if not result.numel():
            return result
        array = result.detach().numpy()
        if width != Width.CAST_UP:
            others.add(array)
        elif function in _CAST_METHODS:
            # A cast leaves the values as they are. They may be a weight or an input, which no call has made.
            if array in cast_up:
                cast_up.add(array)
            else:
                others.add(array)
        elif array not in others:
            cast_up.add(array)
        return result

    copies = [tensor.clone() for tensor in inputs.values()]
    # If the model's code fails in float16, it shows no further casts, and no node is kept for those.
    with suppress(Exception), model.isolated(), InHalf(record):
        model.call(*copies)
    return cast_up, others


def _with_hidden_steps(nodes: set[ir.Node], seen_in_torch: set[str]) -> set[ir.Node]:
    """Add the steps inside one call of torch, such as the root in `rsqrt`, whose values torch never shows."""
    nodes = set(nodes)
    latest = set(nodes)
    for _ in range(_MOST_NODES_PER_CALL):
        producers = set()
        for node in latest:
            for value in inputs_of(node):
                producer = value.producer()
                is_hidden = value.dtype == ir.DataType.FLOAT and value.name not in seen_in_torch
                if is_hidden and producer is not None:
                    producers.add(producer)
        latest = producers - nodes
        nodes |= latest
    return nodes
