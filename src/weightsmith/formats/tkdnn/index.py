"""index.json: the network as an engineer needs it to write the C++ side. See docs/formats/tkdnn.md."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from weightsmith.errors import WeightsmithError

INDEX_FILE = "index.json"
FORMAT = "weightsmith.tkdnn"
VERSION = 1

Shape = tuple[int, ...]
Pair = tuple[int, int]


class IndexItem(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the index's entries."""


class IndexPort(IndexItem, frozen=True):
    """An input or output of the network, under the recipe's name."""

    name: str
    value: str
    dtype: str
    shape: Shape


class FilePart(IndexItem, frozen=True):
    """One array in a layer's file. The offset counts floats, as tkDNN's reader does."""

    name: str
    offset: int
    shape: Shape


class Layer(IndexItem, frozen=True, kw_only=True, tag_field="kind", tag="layer"):
    """One of tkDNN's layers with weights, and the arguments of its constructor."""

    type: Literal["Conv2d", "DeConv2d", "Dense"]
    file: str
    modules: tuple[str, ...]
    input: str
    output: str
    # As the engine sees them: always N, C, H, W.
    input_dims: tuple[int, int, int, int]
    output_dims: tuple[int, int, int, int]
    # As torch sees it.
    output_shape: Shape
    kernel: Pair
    stride: Pair
    padding: Pair
    groups: int
    batchnorm: bool
    additional_bias: bool
    parts: tuple[FilePart, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        """As `Operation.inputs`."""
        return (self.input,)

    @property
    def outputs(self) -> tuple[str, ...]:
        """As `Operation.outputs`."""
        return (self.output,)


class Operation(IndexItem, frozen=True, kw_only=True, tag_field="kind", tag="operation"):
    """A step without weights: an activation, a pooling, a sum."""

    type: str
    # torch's full name for it, such as `aten.add_.Tensor`.
    operator: str
    module: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    output_shapes: tuple[Shape, ...]
    arguments: dict[str, Any]


class Constant(IndexItem, frozen=True):
    """A tensor that an operation reads and that is not a parameter, such as the mean of the images."""

    value: str
    file: str
    dtype: str
    shape: Shape


class Dump(IndexItem, frozen=True):
    """One file in debug/: a value that the network computes, as float32."""

    file: str
    value: str
    shape: Shape
    # None where no module returns it: an input, or what a function makes for a layer.
    module: str | None
    # For a convolution that shares a layer with a BatchNorm: the dump of that whole layer's output.
    fused_into: str | None = None


class Index(IndexItem, frozen=True):
    """The whole of index.json."""

    format: str
    version: int
    inputs: tuple[IndexPort, ...]
    outputs: tuple[IndexPort, ...]
    # Both in execution order.
    steps: tuple[Layer | Operation, ...]
    debug: tuple[Dump, ...]
    constants: tuple[Constant, ...]
    # Modules that have parameters and did not run, and single parameters that nothing read.
    unused: tuple[str, ...]

    @property
    def layers(self) -> list[Layer]:
        """The steps that have weights."""
        return [step for step in self.steps if isinstance(step, Layer)]

    @property
    def files(self) -> set[str]:
        """All the artifact's files, relative to its folder."""
        entries: list[Layer | Dump | Constant] = [*self.layers, *self.debug, *self.constants]
        return {INDEX_FILE, *(entry.file for entry in entries)}


class _IndexHeader(msgspec.Struct):
    """The keys that every version of the index has."""

    format: Any = None
    version: Any = None


def encode_index(index: Index) -> bytes:
    """JSON with one entry a line, so that it reads as a listing and can be searched with grep."""

    def member(value: Any) -> str:
        if isinstance(value, list | tuple) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"
        return json.dumps(value)

    members = (f'  "{key}": {member(value)}' for key, value in msgspec.to_builtins(index).items())
    return ("{\n" + ",\n".join(members) + "\n}\n").encode()


def is_tkdnn_folder(folder: Path) -> bool:
    """Whether the folder has an index.json that says it is ours, of any version."""
    try:
        header = msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=_IndexHeader)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return False
    return bool(header.format == FORMAT)


def read_index(folder: Path) -> Index:
    """The folder's index. Raises WeightsmithError if it is damaged or of another version."""
    path = folder / INDEX_FILE
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=_IndexHeader).version
        if version != VERSION:
            raise WeightsmithError(
                f"{path} has version {version}, and this Weightsmith reads version {VERSION}. "
                "Build the artifact again, or upgrade Weightsmith."
            )
        return msgspec.json.decode(text, type=Index)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise WeightsmithError(f"{path} can't be read as a tkdnn index: {error}") from None
