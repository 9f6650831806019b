"""How much each layer alone moves the outputs when it is quantized.

One session serves all layers: it has a switch for each that rounds its activations, and takes rounded
weights as inputs.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from weightsmith.checks.samples import sample_cases
from weightsmith.formats.graphs import Part
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.layers import WEIGHT_INPUTS, is_weight, layers_of
from weightsmith.formats.onnx.quantization.dynamic import as_int8, needs_unsigned
from weightsmith.formats.onnx.quantization.int4 import as_int4
from weightsmith.formats.onnx.runtime import feed, open_session
from weightsmith.formats.onnx.tied_weights import unshare_transposed
from weightsmith.formats.search_space import Search
from weightsmith.tensors.tensor import Array

_SAMPLES = 64
# Fewer samples are used where all would take longer than this share of the time that is left.
_SHARE_OF_TIME = 0.1


class Layers:
    """Those of all the artifact's graphs, by the names that `keep_dtype` takes."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.sizes: Counter[str] = Counter()
        self._rankings: dict[str, list[str]] = {}
        convolutions = 0
        for part, details in search.plain:
            for name, weights in _open(part, details)[1].items():
                self.sizes[name] += sum(map(_size, weights))
                convolutions += sum(_size(each) for each in weights if "Conv" in _reader(each).op_type)
        self.share_of_convolutions = convolutions / (self.sizes.total() or 1)

    def ranked(self, mode: str) -> list[str]:
        """First the layer that takes away most error for the size that it adds, if it is kept in float."""
        if mode not in self._rankings:
            self._rankings[mode] = self._rank(mode)
        return self._rankings[mode]

    def _rank(self, mode: str) -> list[str]:
        errors: dict[str, float] = {}
        seconds = self._search.seconds_left * _SHARE_OF_TIME / len(self._search.plain)
        for part, details in self._search.plain:
            for name, error in _errors(part, details, mode, seconds).items():
                errors[name] = errors.get(name, 0) + error
        return sorted(filter(errors.get, errors), key=lambda name: -errors[name] / self.sizes[name])


def _open(part: Part, details: dict[str, Any]) -> tuple[ir.Model, dict[str, list[ir.Value]]]:
    model = files.load(part.path)
    unshare_transposed(model.graph)
    layers = layers_of(model, details)
    # A name that an exporter made up means nothing in another graph.
    is_shared = len(part.materials.job.spec.graphs) <= 1
    state = {} if is_shared else part.materials.model().module.state_dict()
    return model, {
        name: weights
        for name, weights in layers.items()
        if all(each.graph is model.graph and is_weight(each) for each in weights)
        and (is_shared or any(f"{key}.".startswith(f"{name}.") for key in state))
    }


def _errors(part: Part, details: dict[str, Any], mode: str, seconds: float) -> dict[str, float]:
    materials = part.materials
    model, layers = _open(part, details)
    is_signed = mode == "static" or not needs_unsigned(model)
    switches = {
        name: _add_switch(model.graph, weights, mode, n) for n, (name, weights) in enumerate(layers.items())
    }
    with tempfile.TemporaryDirectory() as folder:
        files.save(model, Path(folder, "switched.onnx"))
        session = open_session(Path(folder, "switched.onnx"), materials.job.spec.threads)
        cases = sample_cases(
            materials.model(), _SAMPLES, part.format.checked_dims(details), half=materials.half
        )
        feeds = [feed(session, list(case.inputs.values())) for case in cases]
        start, expected = time.monotonic(), [session.run(None, feeds[0])]
        affordable = max(2, int(seconds / (time.monotonic() - start) / (len(layers) + 1)))
        feeds = feeds[:: -(-len(feeds) // affordable)]
        expected += [session.run(None, each) for each in feeds[1:]]
        errors = {}
        for count, (name, weights) in enumerate(layers.items()):
            materials.progress(f"ranking layers, {count + 1} of {len(layers)}")
            changed = {each.name: _rounded(each, mode, is_signed) for each in weights} | switches[name]
            actual = (session.run(None, each | changed) for each in feeds)
            errors[name] = sum(map(_squared_error, actual, expected))
        return errors


def _add_switch(graph: ir.Graph, weights: list[ir.Value], mode: str, number: int) -> dict[str, Array]:
    """Returns the input that turns it on."""
    name = f"weightsmith_switch_{number}"
    switch = ir.val(name, ir.DataType.BOOL, [], const_value=ir.tensor(np.array(False), name=name))
    graph.register_initializer(switch)
    for value in weights:
        assert value.const_value is not None
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(value.const_value.shape.numpy())
    # An initializer that is also an input keeps its value unless it is fed.
    graph.inputs.extend([switch, *weights])
    nodes = dict.fromkeys(node for each in weights for node in each.consumers() if node.graph is graph)
    for node in nodes if mode in ("dynamic", "static") else ():
        if node.op_type in WEIGHT_INPUTS and node.op_type != "Gather":
            added = _round_if(switch, node.inputs[0])
            graph.insert_before(node, added)
            node.replace_input_with(0, added[-1].outputs[0])
        if mode == "static" and (result := node.outputs[0]).uses():
            uses, added = list(result.uses()), _round_if(switch, result)
            graph.insert_after(node, added)
            for reader, position in uses:
                reader.replace_input_with(position, added[-1].outputs[0])
    return {name: np.array(True)}


def _round_if(switch: ir.Value, value: ir.Value | None) -> list[ir.Node]:
    down = ir.node("DynamicQuantizeLinear", [value], num_outputs=3)
    up = ir.node("DequantizeLinear", down.outputs)
    return [down, up, ir.node("Where", [switch, up.outputs[0], value])]


def _rounded(weight: ir.Value, mode: str, is_signed: bool) -> Array:
    """The values that the quantized weight stands for."""
    assert weight.const_value is not None
    array, node = weight.const_value.numpy(), _reader(weight)
    operator = node.op_type
    if mode == "float16":
        return array.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    is_transposed = operator == "MatMul" or (operator == "Gemm" and not node.attributes.get_int("transB", 0))
    seen = array.swapaxes(-1, -2) if is_transposed else array
    # Each row holds the weights of one output.
    rows = seen.reshape(len(seen), -1) if "Conv" in operator else seen.reshape(-1, seen.shape[-1])
    if mode == "int4":
        rows = as_int4(rows) if operator in ("MatMul", "Gemm", "Gather") else rows
    elif operator == "Gather" or (operator == "Conv" and mode == "dynamic"):
        rows = as_int8(rows, None, False)
    elif operator not in ("GRU", "RNN"):
        rows = as_int8(rows, 1, is_signed)
    seen = rows.reshape(seen.shape)
    return np.ascontiguousarray(seen.swapaxes(-1, -2) if is_transposed else seen)


def _squared_error(actual: list[Array], expected: list[Array]) -> float:
    total = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape:
            total += 1
        elif ours.dtype.kind != "f":
            total += np.count_nonzero(ours != theirs) / max(ours.size, 1)
        else:
            finite = np.isfinite(theirs)
            ours, theirs = ours[finite].astype(np.float64), theirs[finite].astype(np.float64)
            total += np.nan_to_num(np.square(ours - theirs).sum() / (np.square(theirs).sum() or 1), nan=1)
    return float(total)


def _reader(weight: ir.Value) -> ir.Node:
    return next(node for node, position in weight.uses() if position in WEIGHT_INPUTS.get(node.op_type, ()))


def _size(weight: ir.Value) -> int:
    return weight.const_value.size if weight.const_value is not None else 0
