"""Running the quantizer that `quantize` names, and reporting how much of the model it has reached."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from weightsmith.checks.samples import MANY_SAMPLES, Sampling
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.graph import ONNXRUNTIME_DOMAIN, name_nodes, name_of
from weightsmith.formats.onnx.layers import is_layer_weight, is_stack, select_nodes, weights_of
from weightsmith.formats.onnx.options import DEFAULT_BLOCK_SIZE, OnnxSettings
from weightsmith.formats.onnx.quantization.dynamic import quantize_dynamic
from weightsmith.formats.onnx.quantization.int4 import quantize_int4, upgrade_to_int4_opset
from weightsmith.formats.onnx.runtime import Feed
from weightsmith.formats.onnx.tied_weights import TRANSPOSED_SUFFIX, unshare_transposed

# With this share of its weights in float32, an int8 file is a third larger than it could be, or more.
_MOST_LEFT_IN_FLOAT = 0.15


@dataclass(frozen=True)
class _FloatWeight:
    """A weight as it was before quantizing."""

    name: str
    # Its number of elements. The copies of a tied weight share that number, so that it counts once.
    size: int
    # The operator that reads it first. None if keep_dtype names a node that reads it.
    operator: str | None
    # False for a table of constants, such as positions that are added.
    is_layer_weight: bool
    is_stack: bool


def quantize(
    model: ir.Model, settings: OnnxSettings, materials: Materials, export: Details, scratch: Path
) -> tuple[ir.Model, Details]:
    """The quantized model, which may be the given one, and its details. `export` has the export's details."""
    mode = settings.options.quantize
    if any(tensor.dtype == ir.DataType.FLOAT16 for _, tensor in files.initializers(model)):
        raise WeightsmithError(
            "quantize needs float32, and the model has float16 weights. Make it in float32."
        )
    if mode == "int4":
        upgrade_to_int4_opset(model)
    passes.LiftConstantsToInitializersPass()(model)
    unshare_transposed(model.graph)
    name_nodes(model.graph)
    kept = select_nodes(model, materials, export, "keep_dtype")
    weights = _float_weights(model, kept)

    details: Details = {}
    if mode == "dynamic":
        quantize_dynamic(model, kept)
    elif mode == "int4":
        block_size = settings.options.block_size or DEFAULT_BLOCK_SIZE
        quantize_int4(model, kept, select_nodes(model, materials, export, "keep_int8"), block_size)
        details = {"block_size": block_size}
    else:
        model, details = _calibrate_and_quantize(model, kept, settings, materials, scratch)

    # onnxruntime's quantizer renames the weight of a Gemm that it leaves alone.
    names_left = {name_of(value).removesuffix("_Transposed") for value in weights_of(model)}
    left = [weight for weight in weights if weight.name in names_left]
    total = _total_size(weights)
    missed = [weight for weight in left if weight.operator is not None]
    if _total_size(missed) > _MOST_LEFT_IN_FLOAT * total:
        materials.warn("left-in-float", _describe_missed(missed, total, export, settings))
    share = 1 - _total_size(left) / total if total else 0.0
    return model, {"quantization": {"mode": mode, "share": round(share, 4), **details}}


def warn_of_onnxruntime_operators(model: ir.Model, materials: Materials) -> None:
    """Warn if the model has operators that no other runtime has."""
    operators = {node.op_type for node in model.graph.all_nodes() if node.domain == ONNXRUNTIME_DOMAIN}
    if operators:
        materials.warn(
            "onnxruntime-only",
            f"it uses {listing(sorted(operators))}, which only onnxruntime has. For another runtime, name "
            "those layers in keep_dtype.",
        )


def _calibrate_and_quantize(
    model: ir.Model, kept: set[ir.Node], settings: OnnxSettings, materials: Materials, scratch: Path
) -> tuple[ir.Model, Details]:
    from weightsmith.formats.onnx.quantization.static import quantize_static

    options = settings.options
    sampling = Sampling(MANY_SAMPLES, until_settled=True, instead=options.calibration)
    input_names = [name_of(value) for value in model.graph.inputs]

    def feeds() -> Iterator[Feed]:
        for case in materials.test_inputs(settings.dynamic).sample_inputs(sampling):
            arrays = [tensor.numpy() for tensor in case.inputs.values()]
            yield dict(zip(input_names, arrays, strict=True))

    return quantize_static(model, kept, options, feeds, materials.job.spec.threads, scratch)


def _float_weights(model: ir.Model, kept: set[ir.Node]) -> list[_FloatWeight]:
    sizes = weights_of(model)
    copies = Counter(name_of(value).removesuffix(TRANSPOSED_SUFFIX) for value in sizes)
    weights = {}
    for value, size in sizes.items():
        name = name_of(value)
        readers = value.consumers()
        operator = readers[0].op_type if kept.isdisjoint(readers) else None
        size_of_copy = size // copies[name.removesuffix(TRANSPOSED_SUFFIX)]
        weights[name] = _FloatWeight(name, size_of_copy, operator, is_layer_weight(value), is_stack(value))
    return list(weights.values())


def _total_size(weights: Sequence[_FloatWeight]) -> int:
    return sum(weight.size for weight in weights)


def _describe_missed(
    missed: Sequence[_FloatWeight], total: int, export: Details, settings: OnnxSettings
) -> str:
    """The warning about weights that stay in float32 although keep_dtype doesn't name them."""
    mode = settings.options.quantize
    state_names = export.get("own_names", {})
    # Dicts, as sets that keep their order.
    names: dict[str, None] = {}
    readers: dict[str, None] = {}
    for weight in sorted(missed, key=lambda weight: (-weight.size, weight.name)):
        names[state_names.get(weight.name, weight.name)] = None
        if weight.is_layer_weight:
            readers[f"{weight.operator}"] = None
        else:
            readers[f"constants of {weight.operator}"] = None

    if mode != "static" and ("Conv" in readers or "ConvTranspose" in readers):
        remedy = "`quantize: static` takes convolutions"
    elif mode != "dynamic" and "LSTM" in readers:
        remedy = "`quantize: dynamic` takes an LSTM"
    elif mode == "static" and any(weight.is_stack for weight in missed):
        remedy = "`quantize: dynamic` takes stacked experts"
    elif mode == "static" and "Gather" in readers:
        remedy = "`quantize: dynamic` takes an EmbeddingBag"
    elif not settings.simplify and not all(weight.is_layer_weight for weight in missed):
        remedy = "`simplify: true` may fold them into weights that it takes"
    else:
        remedy = "`dtype: float16` would halve them"
    return (
        f"{_total_size(missed) / total:.0%} of the weights stay in float32, because `quantize: {mode}` "
        f"doesn't take {listing(readers, 3)} ({listing(names, 3)}). {remedy}. "
        "To leave them, name them in keep_dtype."
    )
