"""Refusing the options of `format: onnx` that can't be built. This runs in planning, before any work."""

from collections import Counter
from collections.abc import Sequence

from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.formats.onnx.options import (
    EXPORT_DEFAULTS,
    INT4_OPSET,
    QUANTIZE_KEYS,
    OnnxOptions,
    OptionChain,
)
from weightsmith.formats.runtime.format import GraphFormat
from weightsmith.schema.dims import example_sizes

_Artifact = GraphFormat[OnnxOptions]


def validate_options(artifact: _Artifact, base: _Artifact | None, chain: OptionChain) -> None:
    """Raise WeightsmithError for keys that contradict each other, the recipe's inputs or `base`.

    `base` is the ONNX artifact that this one is a variant of, and `chain` ends with this one's options.
    """
    if base:
        _validate_variant(artifact, base, OptionChain(chain.options[:-1]))
    _validate_dtype(artifact)
    _validate_quantization(artifact)
    if artifact.options.quantize == "int4" and base is None and not chain.allows_int4():
        raise WeightsmithError(f"quantize: int4 makes a file of opset {INT4_OPSET} or more. Leave out opset.")
    if artifact.job.spec.inputs:
        _validate_names(artifact, chain)


def require_one_name_each(kind: str, names: Sequence[str], ports: Sequence[str]) -> None:
    """If `input_names` or `output_names` is given, it must name all the model's. `kind` says which."""
    if names and len(names) != len(ports):
        raise WeightsmithError(
            f"{kind}_names has {len(names)} ({listing(names)}), and the model {len(ports)} "
            f"({listing(ports)}). Name every {kind}, in order."
        )


def require_distinct_names(names: Sequence[str]) -> None:
    """Refuse a name that occurs twice among a graph's inputs, outputs and appended initializers."""
    for name, count in Counter(names).items():
        if count > 1:
            raise WeightsmithError(
                f"'{name}' is used twice, and an ONNX graph's inputs, outputs and initializers need "
                "names of their own. Set input_names or output_names."
            )


def _validate_variant(variant: _Artifact, base: _Artifact, base_chain: OptionChain) -> None:
    name = base.job.name
    variant.refuse_keys(("keep", "drop", "prune"), f"'{name}' is an ONNX graph already. Set it there.")
    for key in EXPORT_DEFAULTS:
        if getattr(variant.options, key) not in (None, base_chain.exported(key)):
            raise WeightsmithError(
                f"{key} can't be changed here: it is inherited from '{name}'. "
                "Set it there, or leave out `from` to export again."
            )
    if _fixed_by_export(variant) != _fixed_by_export(base):
        raise WeightsmithError(
            f"call, inputs, dims and outputs can't change the shapes and dtypes that '{name}' "
            "was exported with. Leave out `from` to export again."
        )
    is_base_float32 = not base_chain.inherited("quantize") and base_chain.inherited("dtype") != "float16"
    if not is_base_float32 and (variant.options.quantize or variant.options.dtype):
        raise WeightsmithError(
            f"'{name}' is not in float32 any more, so dtype and quantize can't start from it. "
            "Make this from a float32 export."
        )


def _fixed_by_export(artifact: _Artifact) -> object:
    """The call, the inputs' types and constants, and where the outputs come from. It is for comparing."""
    spec = artifact.job.spec
    dynamic = artifact.dynamic_dims()
    fixed_sizes: dict[int | str, int] = {
        dim: size for dim, size in example_sizes(spec.dims).items() if dim not in dynamic
    }
    tensors = []
    for name, tensor in spec.tensors.items():
        shape = [fixed_sizes.get(axis, axis) for axis in tensor.axes]
        tensors.append((name, tensor.dtype, shape))
    constants = {name: argument.value for name, argument in spec.inputs.items()}
    outputs = [(name, spec.output(name).at) for name in spec.outputs]
    return spec.call, tensors, constants, outputs


def _validate_dtype(artifact: _Artifact) -> None:
    options = artifact.options
    input_dtypes = [tensor.dtype for tensor in artifact.job.spec.tensors.values()]
    if options.dtype == "bfloat16" or "bfloat16" in input_dtypes:
        raise WeightsmithError(
            "dtype: onnxruntime can't run bfloat16 on a CPU, so it couldn't be checked. Use float16."
        )
    if options.dtype == "float16" and options.quantize:
        raise WeightsmithError("give dtype: float16 or quantize, not both: quantizing needs float32")
    if options.dtype != "float16":
        artifact.refuse_keys(("on_overflow",), "it needs `dtype: float16`")
        if not options.quantize:
            artifact.refuse_keys(("keep_dtype",), "it needs `dtype: float16` or quantize")


def _validate_quantization(artifact: _Artifact) -> None:
    options = artifact.options
    for mode, keys in QUANTIZE_KEYS.items():
        if options.quantize != mode:
            artifact.refuse_keys(keys, f"it needs `quantize: {mode}`")
    if options.quantizer not in (None, "weightsmith"):
        raise WeightsmithError(
            f"`quantizer: {options.quantizer}` is not supported. Remove the key: Weightsmith's own "
            "quantizer writes the same weights as onnxruntime's, in a file with other bytes."
        )
    # A graph that another feeds is calibrated on that one's samples.
    if options.quantize == "static" and not artifact.job.is_fed:
        _validate_calibration(artifact)


def _validate_calibration(artifact: _Artifact) -> None:
    calibration = artifact.options.calibration
    inputs = artifact.job.spec.tensors
    for name in calibration:
        if name not in inputs:
            raise WeightsmithError(f"calibration: there is no input '{name}'.{suggestion(name, inputs)}")
    has_samples = bool(calibration) or any(tensor.data or tensor.range for tensor in inputs.values())
    if inputs and not has_samples:
        raise WeightsmithError(
            "quantize: static measures the activations' ranges, and needs samples for it. "
            f"Add `calibration: {{{next(iter(inputs))}: FILE.npy}}`, or give the inputs data or a range."
        )


def _validate_names(artifact: _Artifact, chain: OptionChain) -> None:
    spec = artifact.job.spec
    options = artifact.options
    require_one_name_each("input", options.input_names, list(spec.tensors))
    if spec.outputs:
        require_one_name_each("output", options.output_names, list(spec.outputs))
    input_names = chain.inherited("input_names") or spec.tensors
    output_names = chain.inherited("output_names") or spec.outputs
    require_distinct_names([*input_names, *output_names, *options.initializers])
