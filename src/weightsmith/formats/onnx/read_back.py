"""The checks of a finished ONNX file that don't compare its outputs with the model's."""

from pathlib import Path

import onnx_ir as ir
import torch

from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cleanup import oldest_ir_version
from weightsmith.formats.onnx.data_names import CONFIG, corrected_config, fetched_name
from weightsmith.formats.onnx.graph import all_values, name_of
from weightsmith.formats.onnx.initializers import check_trailing
from weightsmith.formats.onnx.options import OnnxSettings
from weightsmith.formats.onnx.random_ops import random_nodes
from weightsmith.formats.onnx.signature import GraphSignature, check_signature, expected_signature
from weightsmith.models.runner import ModelRunner

_QUANTIZED_LAYERS = {
    "dynamic": "It takes no transposed convolution, which `static` does, and no GRU or plain RNN.",
    "int4": "It takes only Linear layers, embeddings and experts, and `static` takes convolutions.",
    "static": "It takes convolutions, Linear layers and embeddings. `dtype: float16` takes any layer.",
}
# The operators that show that each kind of quantization has been applied.
_QUANTIZED_OPERATORS = {
    "dynamic": {"MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "DequantizeLinear"},
    "static": {"DequantizeLinear"},
    "int4": {"DequantizeLinear"},
}


def check_file(settings: OnnxSettings, materials: Materials, path: Path, details: Details) -> Details:
    """Raise CheckError unless the file is what the settings ask for. Returns the manifest's figures."""
    opset = settings.final_opset
    model = files.load(path)
    check_opset_and_signature(model, opset, expected_signature(settings, materials.model()))
    if model.ir_version != oldest_ir_version(opset):
        raise CheckError(f"its IR version is {model.ir_version}, not {oldest_ir_version(opset)}")
    if model.metadata_props != settings.metadata:
        raise CheckError(f"its metadata is {model.metadata_props}, not {settings.metadata}")
    _check_no_notes(model)
    check_trailing(model.graph, details["initializers"])
    if settings.quantize:
        # One of several graphs may have nothing to quantize. Its weights were then named or warned of.
        is_one_of_several = len(materials.job.spec.graphs) > 1
        stays_in_float = is_one_of_several and details.get("quantization", {}).get("share") == 0
        if not stays_in_float:
            _check_quantized(model, settings.quantize)
    elif settings.dtype:
        _check_dtype(settings, model, materials.model(), details)
    _check_no_seeds(model)
    return {"onnx": {"checker": "full", "opset": opset, "ir_version": model.ir_version}}


def check_data_file(path: Path) -> None:
    """Raise CheckError if a library that downloads the graph's folder would miss its data file."""
    data_file = files.data_file(path)
    if data_file.exists() and data_file.name != fetched_name(path.name):
        raise CheckError(f"its data file is {data_file.name}, not {fetched_name(path.name)}")
    if corrected_config(path.parent):
        raise CheckError(f"its {CONFIG} doesn't tell transformers.js which graphs have a data file")


def check_opset_and_signature(model: ir.Model, opset: int, signature: GraphSignature) -> None:
    """Raise CheckError if the model has another opset, or other inputs or outputs."""
    actual_opset = model.opset_imports.get("")
    if actual_opset != opset:
        raise CheckError(f"its opset is {actual_opset}, not {opset}")
    check_signature(model.graph, signature)


def _check_no_notes(model: ir.Model) -> None:
    parts: list[ir.Graph | ir.Node | ir.Value] = [
        *model.graphs(),
        *model.graph.all_nodes(),
        *all_values(model.graph),
    ]
    with_notes = [name_of(part) for part in parts if part.doc_string or part.metadata_props]
    if with_notes:
        raise CheckError(f"it holds an exporter's notes, which name local files, on {listing(with_notes)}")


def _check_no_seeds(model: ir.Model) -> None:
    for node in random_nodes(model.graph):
        if "seed" in node.attributes:
            raise CheckError(
                f"its random node '{node.name}' has a seed, so every session draws the same numbers"
            )


def _check_quantized(model: ir.Model, mode: str) -> None:
    # An int4 embedding is unpacked by ordinary operators, so only its name tells.
    if any(name.endswith("_quantized") for name in model.graph.initializers):
        return
    if not any(node.op_type in _QUANTIZED_OPERATORS[mode] for node in model.graph.all_nodes()):
        raise CheckError(f"quantize: {mode} found nothing to quantize. {_QUANTIZED_LAYERS[mode]}")


def _check_dtype(settings: OnnxSettings, model: ir.Model, source: ModelRunner, details: Details) -> None:
    """Refuse float weights of another type than `dtype`, unless the details list them."""
    # Simplifying a variant makes new constants for the nodes that stay in float32.
    if settings.simplify and not settings.options.dtype:
        return
    dtype = ir.DataType.FLOAT16 if settings.dtype == "float16" else ir.DataType.FLOAT
    allowed = {dtype}
    if torch.float64 not in source.parameter_dtypes():
        # Constants of a step that the model's code takes in float64, such as a position table.
        allowed.add(ir.DataType.DOUBLE)
    exempt = {*details["initializers"], *details.get("float32", ())}
    others = [
        f"{value.name} ({tensor.dtype.numpy().name})"
        for value, tensor in files.initializers(model)
        if tensor.dtype.is_floating_point() and tensor.dtype not in allowed and value.name not in exempt
    ]
    if others:
        raise CheckError(
            f"dtype is {settings.dtype}, but it holds {listing(others)}. Make the model in float32."
        )
