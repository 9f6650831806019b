"""`quantize`: chooses the quantizer, and says how much of the model it reached."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from weightsmith.checks.samples import MANY_SAMPLES, sample_cases
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.layers import is_weight, kept_nodes, weights_of
from weightsmith.formats.onnx.names import name_nodes
from weightsmith.formats.onnx.options import DEFAULT_BLOCK_SIZE
from weightsmith.formats.onnx.quantization.dynamic import quantize_dynamic
from weightsmith.formats.onnx.quantization.int4 import quantize_int4, raise_opset
from weightsmith.formats.onnx.rewriting import ONNXRUNTIME_DOMAIN
from weightsmith.formats.onnx.settings import Settings
from weightsmith.formats.onnx.tied_weights import TRANSPOSED, unshare_transposed

# With this share of its weights in float32, an int8 file is a third larger than it could be, or more.
_LARGE_PART = 0.15


def quantize(
    model: ir.Model, artifact: Settings, materials: Materials, export: Details, scratch: Path
) -> tuple[ir.Model, Details]:
    """`export` is the details of the export."""
    options = artifact.options
    if any(tensor.dtype == ir.DataType.FLOAT16 for _, tensor in files.initializers(model)):
        raise WeightsmithError(
            "quantize needs float32, and the model has float16 weights. Make it in float32."
        )
    if options.quantize == "int4":
        raise_opset(model)
    passes.LiftConstantsToInitializersPass()(model)
    unshare_transposed(model.graph)
    name_nodes(model.graph)
    spared = kept_nodes(model, materials, export)
    weights = weights_of(model)
    # A tied weight counts once, though each way round is now stored by itself.
    copies = Counter((value.name or "").removesuffix(TRANSPOSED) for value in weights)
    names = {value.name or "": size for value, size in weights.items()}
    sizes = {name: size // copies[name.removesuffix(TRANSPOSED)] for name, size in names.items()}
    readers = {value.name or "": _reader(value) for value in weights if spared.isdisjoint(value.consumers())}
    model, report = _quantized(model, spared, artifact, materials, export, scratch)
    # onnxruntime's quantizer renames the weight of a Gemm that it leaves alone.
    left = {(value.name or "").removesuffix("_Transposed") for value in weights_of(model)} & sizes.keys()
    total = sum(sizes.values())
    share = 1 - sum(sizes[name] for name in left) / total if total else 0.0
    missed = {name: sizes[name] for name in sorted(left & readers.keys(), key=lambda n: (-sizes[n], n))}
    if sum(missed.values()) > _LARGE_PART * total:
        renamed = export.get("own_names", {})
        materials.warn("left-in-float", _left_in_float(missed, total, readers, renamed, options.quantize))
    return model, {"quantization": {"mode": options.quantize, "share": round(share, 4), **report}}


def warn_of_own_operators(model: ir.Model, materials: Materials) -> None:
    if own := sorted({node.op_type for node in model.graph.all_nodes() if node.domain == ONNXRUNTIME_DOMAIN}):
        materials.warn(
            "onnxruntime-only",
            f"it uses {listing(own)}, which only onnxruntime has. If that is what will run it, add "
            "`check: {accept: [onnxruntime-only]}`. For another runtime, name those layers in keep_dtype.",
        )


def _quantized(
    model: ir.Model,
    spared: set[ir.Node],
    artifact: Settings,
    materials: Materials,
    export: Details,
    scratch: Path,
) -> tuple[ir.Model, Details]:
    options = artifact.options
    if options.quantize == "int4":
        block_size = options.block_size or DEFAULT_BLOCK_SIZE
        quantize_int4(model, spared, kept_nodes(model, materials, export, "keep_int8"), block_size)
        return model, {"block_size": block_size}
    if options.quantize == "dynamic" and options.quantizer != "onnxruntime":
        quantize_dynamic(model, spared)
        return model, {}
    from weightsmith.formats.onnx.quantization import static as library

    if options.quantize == "dynamic":
        return library.quantize_dynamic(model, spared, scratch), {}
    names = [value.name or "" for value in model.graph.inputs]

    def feeds() -> Iterator[dict[str, Any]]:
        for case in sample_cases(materials.model(), MANY_SAMPLES, artifact.dynamic, options.calibration):
            yield {name: tensor.numpy() for name, tensor in zip(names, case.inputs.values(), strict=True)}

    return library.quantize_static(model, spared, options, feeds, materials.job.spec.threads, scratch)


def _reader(weight: ir.Value) -> str:
    operator = weight.consumers()[0].op_type
    return operator if is_weight(weight) else f"constants of {operator}"


def _left_in_float(
    missed: dict[str, int],
    total: int,
    readers: Mapping[str, str],
    renamed: Mapping[str, str],
    mode: str | None,
) -> str:
    operators = list(dict.fromkeys(readers[name] for name in missed))
    names = listing(dict.fromkeys(renamed.get(name, name) for name in missed), 3)
    if mode != "static" and {"Conv", "ConvTranspose"}.intersection(operators):
        remedy = "`quantize: static` takes convolutions"
    elif mode != "dynamic" and "LSTM" in operators:
        remedy = "`quantize: dynamic` takes an LSTM"
    elif "Gather" in operators:
        remedy = "`quantize: dynamic` with the default quantizer takes an EmbeddingBag"
    elif any(each.startswith("constants") for each in operators):
        remedy = "`simplify: true` may fold them into weights that it takes"
    else:
        remedy = "`dtype: float16` would halve them"
    return (
        f"{sum(missed.values()) / total:.0%} of the weights stay in float32, because `quantize: {mode}` "
        f"doesn't take {listing(operators, 3)} ({names}). {remedy}. To leave them, name them in keep_dtype."
    )
