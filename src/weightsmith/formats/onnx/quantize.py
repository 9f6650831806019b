"""`quantize`, through onnxruntime's quantizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import CalibraterBase

from weightsmith.checks.samples import MANY_SAMPLES, sample_cases
from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.names import name_nodes
from weightsmith.formats.onnx.runtime import open_session
from weightsmith.formats.onnx.settings import Settings
from weightsmith.formats.onnx.ties import unshare_transposed
from weightsmith.models.inputs import Case
from weightsmith.transforms.select import matching

# Before it, DequantizeLinear has no axis.
_FIRST_PER_CHANNEL_OPSET = 13
# Operators with weights, and those that pass their results on. The quantizer's own list has sums and
# softmax too, where one attention mask stretches the range until nothing is left.
_STATIC_OPERATORS = [
    "Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "Relu", "Clip", "MaxPool", "AveragePool",
    "GlobalAveragePool",
]  # fmt: skip


class _Samples:
    """The quantizer's CalibrationDataReader."""

    def __init__(self, names: list[str], cases: Iterator[Case]) -> None:
        self.batches = 0
        self._feeds: Iterator[dict[str, Any]] = (
            {name: tensor.numpy() for name, tensor in zip(names, case.inputs.values(), strict=True)}
            for case in cases
        )

    def get_next(self) -> dict[str, Any] | None:
        feed = next(self._feeds, None)
        self.batches += feed is not None
        return feed


def quantize(
    model: ir.Model, artifact: Settings, materials: Materials, scratch: Path
) -> tuple[ir.Model, Details]:
    graph, options = model.graph, artifact.options
    if any(tensor.dtype == ir.DataType.FLOAT16 for _, tensor in files.initializers(model)):
        raise WeightsmithError(
            "quantize needs float32, and the model has float16 weights. Make it in float32."
        )
    passes.LiftConstantsToInitializersPass()(model)
    unshare_transposed(graph)
    name_nodes(graph)
    kept = matching(graph.initializers, options.keep_dtype, "keep_dtype")
    spared = {node for name in kept for node in graph.initializers[name].consumers()}
    if options.quantize == "dynamic":
        # The quantizer stops at a weight that the graph computes, as under weight norm.
        spared |= {node for node in graph if node.op_type == "Conv" and _has_computed_weight(node)}
    for value in graph.initializers.values():
        # Older quantizers transpose a Gemm's weight, and then trip over the shape declared for it.
        if not value.is_graph_output():
            value.shape = value.type = None
    source, target = scratch / "float.onnx", scratch / "int8.onnx"
    files.save(model, source)
    per_channel = options.quantize == "dynamic" or model.opset_imports[""] >= _FIRST_PER_CHANNEL_OPSET
    # Many runtimes have ConvInteger for unsigned weights only.
    unsigned = options.quantize == "dynamic" and any(node.op_type == "Conv" for node in graph.all_nodes())
    settings = {
        "weight_type": quantization.QuantType.QUInt8 if unsigned else quantization.QuantType.QInt8,
        # x86 without VNNI adds pairs of signed products in 16 bits, which weights past 64 can overflow.
        # The file would pass its check on one CPU and be wrong on another.
        "reduce_range": not unsigned,
        "per_channel": per_channel,
        "nodes_to_exclude": sorted(node.name or "" for node in spared),
        "use_external_data_format": files.data_file(source).exists(),
    }
    report: Details = {"mode": options.quantize}
    try:
        if options.quantize == "dynamic":
            quantization.quantize_dynamic(source, target, **settings)
        else:
            cases = sample_cases(materials.model(), MANY_SAMPLES, artifact.dynamic, options.calibration)
            samples = _Samples([value.name or "" for value in graph.inputs], cases)
            _quantize_static(source, target, samples, materials.job.spec.threads, settings)
            report |= {"per_channel": per_channel, "calibration_batches": samples.batches}
    except (WeightsmithError, OSError):
        raise
    except Exception as error:
        raise WeightsmithError(
            f"quantize: onnxruntime's quantizer fails on this graph ({str(error)[:400] or repr(error)}). "
            "Try `simplify: true`, or spare the layer with keep_dtype."
        ) from error
    quantized = files.load(target)
    quantized.graph.sort()
    return quantized, {"quantization": report}


def _has_computed_weight(node: ir.Node) -> bool:
    return not all(value is None or value.is_initializer() for value in node.inputs[1:])


def _quantize_static(
    source: Path, target: Path, samples: _Samples, threads: int, settings: dict[str, Any]
) -> None:
    def create_session(calibrater: Any) -> None:
        calibrater.infer_session = open_session(calibrater.augmented_model_path, threads, optimize=False)

    # The calibrater would take every core, and the scales' last bits would follow their number.
    with mock.patch.object(CalibraterBase, "create_inference_session", create_session):
        quantization.quantize_static(
            source,
            target,
            samples,
            op_types_to_quantize=_STATIC_OPERATORS,
            extra_options={"MatMulConstBOnly": True},
            **settings,
        )
