"""What can be checked in an ONNX file without running it."""

from pathlib import Path

import onnx_ir as ir
import torch

from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cleanup import oldest_ir_version
from weightsmith.formats.onnx.initializers import check_trailing
from weightsmith.formats.onnx.names import all_values
from weightsmith.formats.onnx.ports import Signature, check_signature
from weightsmith.formats.onnx.random_ops import is_random
from weightsmith.formats.onnx.settings import Settings
from weightsmith.formats.onnx.signature import expected_signature
from weightsmith.models.runner import ModelRunner

_QUANTIZED = {
    "dynamic": {"MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "DequantizeLinear"},
    "static": {"DequantizeLinear"},
    "int4": {"DequantizeLinear"},
}


def check_file(settings: Settings, materials: Materials, path: Path, details: Details) -> Details:
    opset = settings.final_opset
    model = files.load(path)
    check_header(model, opset, expected_signature(settings, materials.model()))
    if model.ir_version != oldest_ir_version(opset):
        raise CheckError(f"its IR version is {model.ir_version}, not {oldest_ir_version(opset)}")
    if model.metadata_props != settings.metadata:
        raise CheckError(f"its metadata is {model.metadata_props}, not {settings.metadata}")
    _check_no_notes(model)
    check_trailing(model.graph, details["initializers"])
    # One of several graphs may have nothing to quantize. If it has weights, they were named or warned of.
    if len(materials.job.spec.graphs) <= 1 or details.get("quantization", {}).get("share") != 0:
        _check_precision(settings, model, materials.model(), details)
    for node in filter(is_random, model.graph.all_nodes()):
        if "seed" in node.attributes:
            raise CheckError(
                f"its random node '{node.name}' has a seed, so every session draws the same noise"
            )
    if settings.dtype == "float16":
        from weightsmith.formats.onnx.precision import check_ranges

        check_ranges(path, materials.trials(settings.dynamic), settings.options.check.samples or 0)
    return {"onnx": {"checker": "full", "opset": opset, "ir_version": model.ir_version}}


def check_header(model: ir.Model, opset: int, signature: Signature) -> None:
    if (found := model.opset_imports.get("")) != opset:
        raise CheckError(f"its opset is {found}, not {opset}")
    check_signature(model.graph, signature)


def _check_no_notes(model: ir.Model) -> None:
    parts: list[ir.Graph | ir.Node | ir.Value] = [
        *model.graphs(),
        *model.graph.all_nodes(),
        *all_values(model.graph),
    ]
    if noted := [part.name or "" for part in parts if part.doc_string or part.metadata_props]:
        raise CheckError(f"it holds an exporter's notes, which name local files, on {listing(noted)}")


def _check_precision(settings: Settings, model: ir.Model, source: ModelRunner, details: Details) -> None:
    if mode := settings.quantize:
        has_table = any(name.endswith("_quantized") for name in model.graph.initializers)
        if not has_table and not any(node.op_type in _QUANTIZED[mode] for node in model.graph.all_nodes()):
            raise CheckError(
                f"quantize: {mode} found nothing to quantize, such as a convolution or a product"
            )
    elif dtype := settings.dtype:
        wanted = {ir.DataType.FLOAT16 if dtype == "float16" else ir.DataType.FLOAT}
        if torch.float64 not in source.parameter_dtypes():
            # Constants of a step that the model's code takes in float64, such as a position table.
            wanted.add(ir.DataType.DOUBLE)
        spared = {*details["initializers"], *details.get("float32", ())}
        others = [
            f"{value.name} ({tensor.dtype.numpy().name})"
            for value, tensor in files.initializers(model)
            if tensor.dtype.is_floating_point() and tensor.dtype not in wanted and value.name not in spared
        ]
        # Simplifying makes new constants for the nodes that stay in float32.
        if others and (settings.options.dtype or not settings.simplify):
            raise CheckError(f"dtype is {dtype}, but it holds {listing(others)}. Make the model in float32.")
