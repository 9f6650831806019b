"""The keys of `format: onnx`, and the settings that follow from them once inheritance is worked out."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from weightsmith.formats.runtime.format import RuntimeOptions
from weightsmith.schema.base import UNORDERED, Data, FilePath, doc

Name = Annotated[str, msgspec.Meta(min_length=1)]
Opset = Annotated[int, msgspec.Meta(ge=11)]

# The keys that only an export can set. Every artifact that is made from it inherits them.
EXPORT_DEFAULTS = {"opset": 18, "exporter": "auto", "dynamic": True, "fold_constants": True}
# The keys that each kind of quantization takes, besides keep_dtype.
QUANTIZE_KEYS = {
    "dynamic": ("quantizer",),
    "static": ("calibration", "calibration_method", "activations"),
    "int4": ("block_size", "keep_int8"),
}
# How many weights share a scale under int4, and in the layers of keep_int8.
DEFAULT_BLOCK_SIZE = 32
INT8_BLOCK_SIZE = 128
# The first opset with 4-bit types.
INT4_OPSET = 21


def quantization_name(mode: str) -> str:
    """The words for a value of `quantize` in messages and reports, such as `dynamic int8`."""
    if mode == "int4":
        return mode
    return f"{mode} int8"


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
    quantizer: Annotated[str | None, doc("Only `weightsmith`, which is the default. Leave it out.")] = None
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
        # With `from` these keys stay unset, so that `opset: 18` over an export at 11 can be refused.
        if self.from_ is not None:
            return
        for key, default in EXPORT_DEFAULTS.items():
            if getattr(self, key) is None:
                msgspec.structs.force_setattr(self, key, default)


@dataclass(frozen=True)
class OptionChain:
    """The options of an export, and then of each variant down to one artifact."""

    options: tuple[OnnxOptions, ...]

    def exported(self, key: str) -> Any:
        """The export's value for a key of EXPORT_DEFAULTS, which its variants can't change."""
        value = getattr(self.options[0], key)
        return EXPORT_DEFAULTS[key] if value is None else value

    def inherited(self, key: str) -> Any:
        """The key's value in the last artifact that sets it, or else None."""
        for options in reversed(self.options):
            if value := getattr(options, key):
                return value
        return None

    def allows_int4(self) -> bool:
        """Whether the export leaves the opset at its default, or asks for one that has 4-bit types."""
        opset: int = self.exported("opset")
        return opset == EXPORT_DEFAULTS["opset"] or opset >= INT4_OPSET


@dataclass(frozen=True)
class OnnxSettings:
    """What writing and checking need to know about one ONNX artifact, with all that it inherits."""

    # This artifact's own options. They name the passes that are still to be applied.
    options: OnnxOptions
    is_lossy: bool
    opset: int
    exporter: str
    fold_constants: bool
    # The named dimensions that take any size.
    dynamic: list[str]
    metadata: dict[str, str]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    # The passes that this artifact or one of its ancestors applies.
    dtype: str | None
    quantize: str | None
    simplify: bool

    @property
    def final_opset(self) -> int:
        """The opset of the finished file. `opset` is that of the export."""
        if self.quantize == "int4":
            return max(self.opset, INT4_OPSET)
        return self.opset
