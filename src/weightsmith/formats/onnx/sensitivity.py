"""For `weightsmith tune`: how much each layer alone moves the outputs when it is quantized.

One session serves all layers. It has a switch for each that fake-quantizes its activations, and it takes
fake-quantized weights as inputs.
"""

import math
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from weightsmith.checks.compare import output_error
from weightsmith.checks.plan import Split
from weightsmith.checks.samples import Sampling
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.graph import name_of, tensor_of
from weightsmith.formats.onnx.layers import WEIGHT_INPUTS, is_layer_weight, is_stack, layer_nodes, layers_of
from weightsmith.formats.onnx.options import DEFAULT_BLOCK_SIZE
from weightsmith.formats.onnx.quantization.blocks import fake_quantize_blocks
from weightsmith.formats.onnx.quantization.dynamic import fake_quantize_int8, needs_unsigned_weights
from weightsmith.formats.onnx.runtime import Feed, make_feed, open_session
from weightsmith.formats.onnx.tied_weights import unshare_transposed
from weightsmith.formats.search_space import PlainGraph, Search
from weightsmith.tensors.tensor import Array

_SAMPLES = 64
# Fewer samples are used where all would take longer than this share of the time that is left.
_SHARE_OF_TIME = 0.1


class LayerRanking:
    """The layers of all the artifact's graphs, by the names that `keep_dtype` takes."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._rankings: dict[str, list[str]] = {}
        # Each layer's number of weights.
        self.sizes: Counter[str] = Counter()
        in_convolutions = 0
        for graph in search.plain:
            _, layers = _load_layers(graph)
            for name, weights in layers.items():
                for weight in weights:
                    self.sizes[name] += tensor_of(weight).size
                    if "Conv" in layer_nodes(weight)[0].op_type:
                        in_convolutions += tensor_of(weight).size
        self.share_of_convolutions = in_convolutions / (self.sizes.total() or 1)

    def ranked(self, mode: str) -> list[str]:
        """The layers that cause any error in this mode, the one with most error for its size first."""
        if mode not in self._rankings:
            self._rankings[mode] = self._rank(mode)
        return self._rankings[mode]

    def _rank(self, mode: str) -> list[str]:
        errors: dict[str, float] = defaultdict(float)
        seconds = self._search.seconds_left * _SHARE_OF_TIME / len(self._search.plain)
        for graph in self._search.plain:
            for name, error in _layer_errors(graph, mode, seconds).items():
                errors[name] += error
        names = [name for name, error in errors.items() if error]
        return sorted(names, key=lambda name: -errors[name] / self.sizes[name])


def _load_layers(graph: PlainGraph) -> tuple[ir.Model, dict[str, list[ir.Value]]]:
    """The graph's model, and the weights of each layer that can be measured and named in `keep_dtype`."""
    model = files.load(graph.path)
    unshare_transposed(model.graph)
    layers = {
        name: weights
        for name, weights in layers_of(model, graph.details).items()
        if all(weight.graph is model.graph and is_layer_weight(weight) for weight in weights)
    }
    if len(graph.materials.job.spec.graphs) > 1:
        # A name that an exporter has made up means nothing in another graph.
        state = graph.materials.model().module.state_dict()
        for name in list(layers):
            if not any(f"{key}.".startswith(f"{name}.") for key in state):
                del layers[name]
    return model, layers


def _layer_errors(graph: PlainGraph, mode: str, seconds: float) -> dict[str, float]:
    """The squared error of the outputs with each layer alone quantized. It takes about so many seconds."""
    materials = graph.materials
    model, layers = _load_layers(graph)
    signed = mode == "static" or not needs_unsigned_weights(model)
    editor = GraphEditor(model.graph)
    switches = {name: _add_switch(editor, weights, mode) for name, weights in layers.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "switched.onnx")
        files.save(model, path)
        session = open_session(path, materials.job.spec.threads)
        cases = materials.test_inputs(graph.dynamic_dims).sample_inputs(
            Sampling(_SAMPLES, split=Split.SEARCH)
        )
        feeds = [make_feed(session, case.inputs.values()) for case in cases]
        baseline = _run_baseline(session, feeds, seconds / (len(layers) + 1))

        errors = dict.fromkeys(layers, 0.0)
        for number, (name, weights) in enumerate(layers.items(), 1):
            materials.progress(f"ranking layers, {number} of {len(layers)}")
            overrides = {name_of(weight): _fake_quantized(weight, mode, signed) for weight in weights}
            overrides[switches[name]] = np.array(True)
            for feed, expected in baseline:
                errors[name] += sum(map(_output_cost, session.run(None, feed | overrides), expected))
        return errors


def _run_baseline(session: Any, feeds: list[Feed], seconds: float) -> list[tuple[Feed, list[Array]]]:
    """As many evenly spaced feeds as can be run in this time, each with its outputs in float32."""
    start = time.monotonic()
    baseline = [(feeds[0], session.run(None, feeds[0]))]
    affordable = max(2, int(seconds / (time.monotonic() - start)))
    stride = math.ceil(len(feeds) / affordable)
    for feed in feeds[stride::stride]:
        baseline.append((feed, session.run(None, feed)))
    return baseline


def _output_cost(actual: Array, expected: Array) -> float:
    """The square of the checks' relative error, or the share of unequal labels. With neither, it is 1."""
    if expected.dtype.kind != "f" and actual.shape == expected.shape:
        return float(np.count_nonzero(actual != expected) / max(expected.size, 1))
    error = output_error(torch.from_numpy(actual), torch.from_numpy(expected))
    return error**2 if math.isfinite(error) else 1.0


def _add_switch(editor: GraphEditor, weights: list[ir.Value], mode: str) -> str:
    """Let a feed replace one layer's weights, and quantize its activations. Returns the switch's name."""
    graph = editor.main_graph
    switch = editor.constant("weightsmith_switch", False)
    for weight in weights:
        weight.dtype = ir.DataType.FLOAT
        weight.shape = ir.Shape(tensor_of(weight).shape.numpy())
    # An initializer that is also an input keeps its value unless it is fed.
    graph.inputs.extend([switch, *weights])
    if mode not in ("dynamic", "static") or (mode == "dynamic" and all(map(is_stack, weights))):
        return name_of(switch)

    nodes = dict.fromkeys(node for weight in weights for node in weight.consumers() if node.graph is graph)
    for node in nodes:
        if node.op_type in WEIGHT_INPUTS and not node.op_type.startswith("Gather"):
            editor.move_before(node)
            node.replace_input_with(0, _fake_quantize_if(editor, switch, node.inputs[0]))
        readers = list(node.outputs[0].uses())
        if mode == "static" and readers:
            editor.move_after(node)
            result = _fake_quantize_if(editor, switch, node.outputs[0])
            for reader, position in readers:
                reader.replace_input_with(position, result)
    return name_of(switch)


def _fake_quantize_if(editor: GraphEditor, switch: ir.Value, value: ir.Value | None) -> ir.Value:
    quantized = editor.add_node("DynamicQuantizeLinear", [value], {}, num_outputs=3)
    return editor.op("Where", switch, editor.op("DequantizeLinear", *quantized.outputs), value)


def _fake_quantized(weight: ir.Value, mode: str, signed: bool) -> Array:
    """The float32 values that the weight stands for once it is quantized, or cast to float16."""
    array = tensor_of(weight).numpy()
    if mode == "float16":
        return array.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    if mode != "static" and is_stack(weight):
        width = array.shape[-1]
        bits, block_size = (4, DEFAULT_BLOCK_SIZE) if mode == "int4" else (8, width)
        return fake_quantize_blocks(array.reshape(-1, width), bits, block_size).reshape(array.shape)
    node = layer_nodes(weight)[0]
    operator = node.op_type.removesuffix("ND")
    has_inputs_first = operator == "MatMul" or (
        operator == "Gemm" and not node.attributes.get_int("transB", 0)
    )
    if has_inputs_first:
        array = array.swapaxes(-1, -2)
    # Each row holds the weights of one output.
    rows = array.reshape(len(array), -1) if "Conv" in operator else array.reshape(-1, array.shape[-1])
    array = _fake_quantized_rows(rows, operator, mode, signed).reshape(array.shape)
    if has_inputs_first:
        array = array.swapaxes(-1, -2)
    return np.ascontiguousarray(array)


def _fake_quantized_rows(rows: Array, operator: str, mode: str, signed: bool) -> Array:
    """As this mode's quantizer rounds this operator's weight. One that it doesn't take stays as it is."""
    if mode == "int4":
        if operator in ("MatMul", "Gemm", "Gather"):
            return fake_quantize_blocks(rows, bits=4, block_size=DEFAULT_BLOCK_SIZE)
        return rows
    if operator == "Gather" or (operator == "Conv" and mode == "dynamic"):
        return fake_quantize_int8(rows, shared_axis=None, signed=False)
    if operator in ("GRU", "RNN"):
        return rows
    return fake_quantize_int8(rows, shared_axis=1, signed=signed)
