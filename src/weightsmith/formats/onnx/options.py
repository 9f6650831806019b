"""The keys of `format: onnx`."""

from typing import Annotated, Literal

import msgspec

from weightsmith.formats.runtime.format import RuntimeOptions
from weightsmith.schema.base import UNORDERED, Data, FilePath, doc

Name = Annotated[str, msgspec.Meta(min_length=1)]
Opset = Annotated[int, msgspec.Meta(ge=11)]

# The keys that an export settles for every artifact made from it.
EXPORT_DEFAULTS = {"opset": 18, "exporter": "auto", "dynamic": True, "fold_constants": True}
# The keys that each kind of quantization takes, besides keep_dtype.
QUANTIZE_KEYS = {
    "dynamic": ("quantizer",),
    "static": ("calibration", "calibration_method", "activations"),
    "int4": ("block_size", "keep_int8"),
}
DEFAULT_BLOCK_SIZE = 32
INT8_BLOCK_SIZE = 128
# The first with 4-bit types.
INT4_OPSET = 21


def quantization_name(mode: str) -> str:
    return mode if mode == "int4" else f"{mode} int8"


class OnnxOptions(RuntimeOptions, frozen=True, kw_only=True):
    opset: Annotated[Opset | None, doc("The operator set's version. Default: 18.")] = None
    exporter: Annotated[
        Literal["auto", "dynamo", "torchscript"] | None, doc("Which of torch's exporters. Default: auto.")
    ] = None
    input_names: Annotated[tuple[Name, ...], doc("The inputs' names in the file, in order.")] = ()
    output_names: Annotated[tuple[Name, ...], doc("The outputs' names in the file, in order.")] = ()
    fold_constants: Annotated[bool | None, doc("Compute constants while exporting. Default: true.")] = None
    simplify: Annotated[bool, doc("Simplify the graph with onnxslim.")] = False
    quantize: Annotated[
        Literal["dynamic", "static", "int4"] | None, doc("Quantize to 8 bits, or the weights to 4.")
    ] = None
    quantizer: Annotated[
        Literal["weightsmith", "onnxruntime"] | None, doc("Who writes dynamic int8. Default: weightsmith.")
    ] = None
    activations: Annotated[
        Literal["uint8", "int8"] | None, doc("Their type under static quantization. Default: uint8.")
    ] = None
    block_size: Annotated[
        Literal[16, 32, 64, 128, 256] | None, doc("How many int4 weights share a scale. Default: 32.")
    ] = None
    keep_int8: Annotated[tuple[str, ...], doc("Layers whose weights get 8 bits under int4.")] = ()
    calibration_method: Annotated[
        Literal["minmax", "percentile", "entropy"] | None,
        doc("How static quantization chooses the activations' ranges. Default: minmax."),
    ] = None
    calibration: Annotated[
        dict[str, Data], UNORDERED, doc("Each input's data for static quantization. Default: its own.")
    ] = {}  # noqa: RUF012
    initializers: Annotated[
        dict[str, FilePath], doc("Arrays to append, in order, from .npy or .npz files.")
    ] = {}  # noqa: RUF012
    metadata: Annotated[dict[str, str], UNORDERED, doc("Text for the model's metadata_props.")] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        # With `from` they stay unset, so that `opset: 18` over an export at 11 can be refused.
        if self.from_ is None:
            for key, default in EXPORT_DEFAULTS.items():
                if getattr(self, key) is None:
                    msgspec.structs.force_setattr(self, key, default)
