"""onnxruntime's quantizer, which writes `quantize: static`, and `dynamic` under `quantizer: onnxruntime`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import MinMaxCalibrater, TensorData

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.options import OnnxOptions
from weightsmith.formats.onnx.quantization.calibration import narrowed
from weightsmith.formats.onnx.quantization.dynamic import needs_unsigned
from weightsmith.formats.onnx.runtime import open_session

Feeds = Callable[[], Iterator[dict[str, Any]]]

# Before this opset, DequantizeLinear has no axis.
_FIRST_PER_CHANNEL_OPSET = 13
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PASSING_ON = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool")
# The quantizer's own list has every sum and softmax too, where one attention mask stretches the range
# until nothing is left.
_STATIC_OPERATORS = [*_CONVOLUTIONS, "Gemm", "MatMul", "Gather", *_PASSING_ON]


class _Reader:
    """The quantizer's CalibrationDataReader."""

    def __init__(self, feeds: Iterator[dict[str, Any]]) -> None:
        self.batches = 0
        self._feeds = feeds

    def get_next(self) -> dict[str, Any] | None:
        feed = next(self._feeds, None)
        self.batches += feed is not None
        return feed


def quantize_static(
    model: ir.Model, spared: set[ir.Node], options: OnnxOptions, feeds: Feeds, threads: int, scratch: Path
) -> tuple[ir.Model, Details]:
    method, reader = options.calibration_method or "minmax", _Reader(feeds())
    per_channel = model.opset_imports[""] >= _FIRST_PER_CHANNEL_OPSET
    # On x86, onnxruntime runs a convolution in float if its signed input or output has two readers.
    is_signed = options.activations == "int8"
    if not is_signed:
        spared = spared | {node for node in model.graph if node.op_type == "Add"} - _residual_sums(
            model, spared
        )
    least_and_greatest = MinMaxCalibrater.compute_data

    def create_session(calibrater: Any) -> None:
        # The calibrater would take every core, and the scales' last bits would follow their number.
        calibrater.infer_session = open_session(calibrater.augmented_model_path, threads, optimize=False)

    def compute_ranges(calibrater: Any) -> Any:
        found = least_and_greatest(calibrater)
        if method != "minmax":
            ranges = {name: (each.lowest.item(), each.highest.item()) for name, each in found.data.items()}
            for name, ends in narrowed(ranges, method, scratch / "float.onnx", feeds(), threads).items():
                low, high = (np.full_like(found[name].lowest, end) for end in ends)
                found[name] = TensorData(lowest=low, highest=high)
        return found

    with mock.patch.multiple(
        MinMaxCalibrater, create_inference_session=create_session, compute_data=compute_ranges
    ):
        quantized = _run(
            quantization.quantize_static,
            model,
            spared,
            scratch,
            calibration_data_reader=reader,
            op_types_to_quantize=_STATIC_OPERATORS if is_signed else [*_STATIC_OPERATORS, "Add"],
            activation_type=quantization.QuantType.QInt8 if is_signed else quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            reduce_range=True,
            per_channel=per_channel,
            extra_options={"MatMulConstBOnly": True},
        )
    return quantized, {
        "activations": "int8" if is_signed else "uint8",
        "per_channel": per_channel,
        "calibration_method": method,
        "calibration_batches": reader.batches,
    }


def quantize_dynamic(model: ir.Model, spared: set[ir.Node], scratch: Path) -> ir.Model:
    # The quantizer stops at a weight that the graph computes, as under weight norm.
    computed = {
        node
        for node in model.graph
        if node.op_type == "Conv"
        and not all(each is None or each.is_initializer() for each in node.inputs[1:])
    }
    unsigned = needs_unsigned(model)
    return _run(
        quantization.quantize_dynamic,
        model,
        spared | computed,
        scratch,
        weight_type=quantization.QuantType.QUInt8 if unsigned else quantization.QuantType.QInt8,
        reduce_range=not unsigned,
        per_channel=True,
    )


def _residual_sums(model: ir.Model, spared: set[ir.Node]) -> set[ir.Node]:
    """The sums of quantized convolutions' results. In float, each would convert its operands and back."""
    in_integers: set[ir.Node | None] = set()
    for node in model.graph:
        follows = [value is not None and value.producer() in in_integers for value in node.inputs]
        if node not in spared and (
            node.op_type in _CONVOLUTIONS
            or (node.op_type in _PASSING_ON and follows[0])
            or (node.op_type == "Add" and all(follows))
        ):
            in_integers.add(node)
    return {node for node in in_integers if node is not None and node.op_type == "Add"}


def _run(
    quantizer: Callable[..., None], model: ir.Model, spared: set[ir.Node], scratch: Path, **settings: Any
) -> ir.Model:
    for value in model.graph.initializers.values():
        # Older quantizers transpose a Gemm's weight, and then trip over the shape declared for it.
        if not value.is_graph_output():
            value.shape = value.type = None
    source, target = scratch / "float.onnx", scratch / "int8.onnx"
    files.save(model, source)
    try:
        quantizer(
            source,
            target,
            nodes_to_exclude=sorted(node.name or "" for node in spared),
            use_external_data_format=files.data_file(source).exists(),
            **settings,
        )
    except (WeightsmithError, OSError):
        raise
    except Exception as error:
        raise WeightsmithError(
            f"quantize: onnxruntime's quantizer fails on this graph ({str(error)[:400] or repr(error)}). "
            "Try `simplify: true`, or spare the layer with keep_dtype."
        ) from error
    quantized = files.load(target)
    quantized.graph.sort()
    return quantized
