"""`quantize: static`: int8 weights and activations, written in QDQ form by onnxruntime's quantizer.

Its `quantize_static` calibrates on every core and takes no ranges from outside. So we call its two parts
ourselves: the calibrator, and then the quantizer.
"""

import bisect
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import MinMaxCalibrater, TensorData
from onnxruntime.quantization.quant_utils import load_model_with_shape_infer

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.editing import GraphEditor
from weightsmith.formats.onnx.failures import cause_of, in_module, tool_failure
from weightsmith.formats.onnx.graph import inputs_of, module_path, name_of, optional_input
from weightsmith.formats.onnx.options import OnnxOptions
from weightsmith.formats.onnx.quantization.calibration import clip_ranges
from weightsmith.formats.onnx.runtime import Feed, open_session

# Starts a new pass over the calibration data.
CalibrationFeeds = Callable[[], Iterator[Feed]]

# Before this opset, DequantizeLinear has no axis.
_FIRST_PER_CHANNEL_OPSET = 13
_CONVOLUTIONS = ("Conv", "ConvTranspose")
# Given a quantized input, these give a quantized output.
_ACTIVATIONS_AND_POOLS = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool")
# The quantizer's own list has every sum and softmax too. There, one attention mask stretches the range until
# all other values round to zero.
_QUANTIZED_OPERATORS = (*_CONVOLUTIONS, "Gemm", "MatMul", "Gather", *_ACTIVATIONS_AND_POOLS)
# The second round's histograms span only what the first has kept, so their bins are finer.
_CLIPPING_ROUNDS = 2


class _CalibrationReader:
    """Serves as onnxruntime's CalibrationDataReader, and counts the batches."""

    def __init__(self, feeds: Iterator[Feed]) -> None:
        self.batches = 0
        self._feeds = feeds

    def get_next(self) -> Feed | None:
        """The next batch, or None after the last."""
        feed = next(self._feeds, None)
        if feed is not None:
            self.batches += 1
        return feed


def quantize_static(
    model: ir.Model,
    kept: set[ir.Node],
    options: OnnxOptions,
    feeds: CalibrationFeeds,
    threads: int,
    scratch: Path,
) -> tuple[ir.Model, Details]:
    """Quantize all nodes but `kept`. Returns a new model, whose file is in `scratch`, and its details."""
    method = options.calibration_method or "minmax"
    activations = options.activations or "uint8"
    per_channel = model.opset_imports[""] >= _FIRST_PER_CHANNEL_OPSET
    operators = list(_QUANTIZED_OPERATORS)
    kept = kept | _computed_bases(model)
    overrides = _adapt_transposed_convolutions(model, kept) if per_channel else {}
    # Sums are quantized only with unsigned activations. On x86, onnxruntime runs a convolution in float if
    # its signed input or output has two readers.
    if activations == "uint8":
        operators.append("Add")
        sums = {node for node in model.graph if node.op_type == "Add"}
        kept = kept | (sums - _residual_sums(model, kept))

    float_path = scratch / "float.onnx"
    int8_path = scratch / "int8.onnx"
    _forget_initializer_types(model)
    files.save(model, float_path)
    reader = _CalibrationReader(feeds())
    try:
        ranges = _measure_ranges(float_path, operators, reader, threads)
        if method != "minmax":
            for _ in range(_CLIPPING_ROUNDS):
                _clip_outliers(ranges, method, float_path, feeds(), threads)
    except (WeightsmithError, OSError, MemoryError):
        raise
    except Exception as error:
        raise WeightsmithError(
            f"quantize: {tool_failure('onnxruntime fails on the calibration data', error)} "
            "Give it samples that the float32 file can run."
        ) from error

    # The quantizer would fail on these even if no quantized node needs them.
    unbounded = {name for name, data in ranges.data.items() if not np.isfinite(data.range_value).all()}
    for name in unbounded:
        del ranges.data[name]

    def write(nodes_in_float: set[ir.Node]) -> None:
        _write_qdq(
            float_path, int8_path, ranges, operators, nodes_in_float, activations, per_channel, overrides
        )

    try:
        write(kept)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        nodes = [node for node in model.graph if node.op_type in operators and node not in kept]
        culprit = _first_failing(nodes, lambda others: write(kept | others))
        raise WeightsmithError(_describe_failure(error, culprit, unbounded)) from error

    quantized = files.load(int8_path)
    quantized.graph.sort()
    return quantized, {
        "activations": activations,
        "per_channel": per_channel,
        "calibration_method": method,
        "calibration_batches": reader.batches,
    }


def _first_failing(nodes: list[ir.Node], write_without: Callable[[set[ir.Node]], None]) -> ir.Node | None:
    """The first node with which the quantizer fails, by bisection. None if it fails without any too."""

    def fails_with_first(count: int) -> bool:
        try:
            write_without(set(nodes[count:]))
        except Exception:
            return True
        return False

    count = bisect.bisect_left(range(len(nodes)), True, key=fails_with_first)
    return nodes[count - 1] if count else None


def _describe_failure(error: Exception, node: ir.Node | None, unbounded: set[str]) -> str:
    cause = f"{type(error).__name__}: {cause_of(error)}"
    if node is None:
        return (
            f"quantize: onnxruntime's quantizer fails on this graph, whichever layers it takes: {cause} "
            "Use `quantize: dynamic` or `dtype: float16`, which don't need it."
        )
    if any(value.name in unbounded for value in (*inputs_of(node), *node.outputs)):
        cause = "it meets an infinity or a NaN, so it has no range."
    module = module_path(node)
    weights = [name_of(value) for value in inputs_of(node) if value.is_initializer()]
    remedy = "Use `quantize: dynamic`, or move that step into a submodule and name it in keep_dtype."
    if module or weights:
        remedy = f"Add '{module or weights[0]}' to keep_dtype, to leave it in float32."
    return (
        f"quantize: onnxruntime's quantizer fails on a {node.op_type} {in_module(module)}: {cause} {remedy}"
    )


def _computed_bases(model: ir.Model) -> set[ir.Node]:
    """The nodes that look up a basis in a vector, as for an STFT, and the products with it.

    They hold no weights, and a spectrum has too wide a range for 8 bits.
    """
    nodes = set()
    for node in model.graph:
        lookup = inputs_of(node)[0].producer() if node.op_type == "MatMul" else None
        if lookup is None or lookup.op_type != "Gather":
            continue
        table = inputs_of(lookup)[0].const_value
        if table is not None and len(table.shape) == 1:
            nodes.update([lookup, node])
    return nodes


def _adapt_transposed_convolutions(model: ir.Model, kept: set[ir.Node]) -> dict[str, Any]:
    """Prepare those whose weight can't have a scale for each output channel. Returns the weights' overrides.

    A grouped weight has the axes (inputs, outputs of one group), and one that is shared with an ordinary
    convolution has that one's scales. An integer bias needs its channel's scale, so these stay in float32.
    """
    editor = GraphEditor(model.graph)
    overrides = {}
    for node in list(model.graph):
        if node.op_type != "ConvTranspose" or node in kept:
            continue
        weight = inputs_of(node)[1]
        groups = node.attributes.get_int("group", 1)
        is_shared = any(reader.op_type == "Conv" for reader in weight.consumers())
        if weight.const_value is None or (groups == 1 and not is_shared):
            continue
        shape = weight.const_value.shape.numpy()
        _separate_bias(editor, node, spatial_axes=len(shape) - 2)
        # Along the usual second axis, a depthwise weight would have one scale for all its channels.
        if is_shared or groups > shape[1]:
            scheme = {"quant_type": QuantType.QInt8, "symmetric": True, "reduce_range": True}
            overrides[name_of(weight)] = [{"axis": 0, **scheme}]
    return overrides


def _separate_bias(editor: GraphEditor, node: ir.Node, spatial_axes: int) -> None:
    """Replace a convolution that has a bias by one without, and a sum."""
    bias = optional_input(node, 2)
    if bias is None:
        return
    editor.move_before(node)
    unbiased = editor.add_node(node.op_type, node.inputs[:2], node.attributes)
    per_channel = editor.op("Reshape", bias, editor.literal([-1] + [1] * spatial_axes, np.int64))
    editor.replace(node, [editor.op("Add", unbiased.outputs[0], per_channel)])
    unbiased.name = node.name


def _residual_sums(model: ir.Model, kept: set[ir.Node]) -> set[ir.Node]:
    """The sums of quantized convolutions' results. In float, each would convert its operands and back."""
    quantized: set[ir.Node] = set()
    for node in model.graph:
        if node in kept:
            continue
        is_input_quantized = [value is not None and value.producer() in quantized for value in node.inputs]
        if (
            node.op_type in _CONVOLUTIONS
            or (node.op_type in _ACTIVATIONS_AND_POOLS and is_input_quantized[0])
            or (node.op_type == "Add" and all(is_input_quantized))
        ):
            quantized.add(node)
    return {node for node in quantized if node.op_type == "Add"}


def _forget_initializer_types(model: ir.Model) -> None:
    """Older quantizers transpose a Gemm's weight, and then fail on the shape that is declared for it."""
    for value in model.graph.initializers.values():
        if not value.is_graph_output():
            value.shape = None
            value.type = None


def _measure_ranges(path: Path, operators: list[str], reader: _CalibrationReader, threads: int) -> Any:
    """The least and greatest value of each activation, as onnxruntime's TensorsData."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        augmented_path = str(Path(folder, "augmented.onnx"))
        calibrator = MinMaxCalibrater(
            path, operators, augmented_path, use_external_data_format=files.data_file(path).exists()
        )
        calibrator.augment_graph()
        # Its own session would take every core, and the scales' last bits would depend on their number.
        calibrator.infer_session = open_session(augmented_path, threads, optimize=False)
        calibrator.collect_data(reader)
        return calibrator.compute_data()


def _clip_outliers(ranges: Any, method: str, path: Path, feeds: Iterator[Feed], threads: int) -> None:
    """Narrow the ranges in onnxruntime's TensorsData by a calibration method."""
    bounds = {name: (data.lowest.item(), data.highest.item()) for name, data in ranges.data.items()}
    for name, (low, high) in clip_ranges(bounds, method, path, feeds, threads).items():
        like = ranges[name].lowest
        ranges[name] = TensorData(lowest=np.full_like(like, low), highest=np.full_like(like, high))


def _write_qdq(
    source: Path,
    target: Path,
    ranges: Any,
    operators: list[str],
    kept: set[ir.Node],
    activations: str,
    per_channel: bool,
    overrides: dict[str, Any],
) -> None:
    activation_type = QuantType.QInt8 if activations == "int8" else QuantType.QUInt8
    quantizer = QDQQuantizer(
        load_model_with_shape_infer(source),
        per_channel=per_channel,
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=activation_type,
        tensors_range=ranges,
        nodes_to_quantize=[],
        nodes_to_exclude=sorted(node.name or "" for node in kept),
        op_types_to_quantize=operators,
        extra_options={"MatMulConstBOnly": True, "TensorQuantOverrides": overrides},
    )
    quantizer.quantize_model()
    quantizer.model.save_model_to_file(target, files.data_file(source).exists())
