"""The keys of a recipe that its artifacts share: the weights, the model, and how to run it."""

from typing import Annotated, Literal

from weightsmith.schema.base import DTYPE, UNORDERED, Data, FilePath, Options, Target, doc
from weightsmith.schema.source import Source

Axis = Annotated[int, doc("A fixed size.", ge=0)] | str
DimSize = Annotated[int, doc("A size.", ge=1)]
Dims = Annotated[dict[str, DimSize | tuple[DimSize, ...]], UNORDERED]
InputDType = Literal[
    "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]


class Images(Options, frozen=True):
    images: Annotated[FilePath, doc("A glob of image files.")]
    resize: Annotated[DimSize | None, doc("The length of the shorter side after scaling.")] = None
    crop: Annotated[DimSize | None, doc("The side of the centre square that is kept.")] = None
    mean: Annotated[tuple[float, ...], doc("Subtracted per channel from values in [0, 1].")] = (0.0,)
    std: Annotated[tuple[float, ...], doc("Divides each channel after that.")] = (1.0,)


class Input(Options, frozen=True):
    shape: Annotated[tuple[Axis, ...], doc("Numbers and names of dimensions.")]
    dtype: Annotated[InputDType, DTYPE, doc("The element type.")] = "float32"
    range: Annotated[tuple[float, ...] | None, doc("Uniform values from low up to, but not, high.")] = None
    data: Annotated[Data | None, doc("Real samples, along the first axis.")] = None

    def __post_init__(self) -> None:
        if self.range is not None and (len(self.range) != 2 or self.range[0] > self.range[1]):
            raise ValueError("range must be [low, high]")
        if self.range is not None and self.data is not None:
            raise ValueError("give range or data, not both")


class Output(Options, frozen=True):
    shape: Annotated[tuple[Axis, ...] | None, doc("Numbers and names of dimensions.")] = None


class Load(Options, frozen=True):
    allow_missing: Annotated[tuple[str, ...], doc("Globs of tensors that the checkpoint may lack.")] = ()
    allow_unexpected: Annotated[tuple[str, ...], doc("Globs of tensors that the model may lack.")] = ()


class ModelSpec(Options, frozen=True):
    source: Annotated[
        Source | Literal["model"], doc("The checkpoint, or `model` for the constructor's weights.")
    ]
    model: Annotated[Target | None, doc("A class or function that returns the module.")] = None
    call: Annotated[str | None, doc("The method or submodule to run.")] = None
    load: Annotated[Load, doc("Exceptions to strict loading.")] = Load()
    inputs: Annotated[dict[str, Input], doc("The model's inputs, in order.")] = {}  # noqa: RUF012
    dims: Annotated[Dims, doc("The sizes of named dimensions.")] = {}  # noqa: RUF012
    outputs: Annotated[tuple[str, ...] | dict[str, Output], doc("The outputs' names, in order.")] = ()
    seed: Annotated[int, doc("Set before the model is made and before each call.", ge=0, lt=2**32)] = 0
    threads: Annotated[int, doc("Threads that run the model; results depend on the number.", ge=1)] = 1
    deps: Annotated[tuple[FilePath, ...], doc("Globs of other files that the model's code reads.")] = ()

    @property
    def runnable(self) -> bool:
        """Whether outputs can be computed, and so compared."""
        return self.model is not None and bool(self.inputs)

    @property
    def named_dims(self) -> list[str]:
        """The names in the inputs' shapes, in order of first use."""
        axes = (axis for spec in self.inputs.values() for axis in spec.shape)
        return list(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))


def data_files(data: Data | None) -> list[str]:
    """The path or glob that `data` reads, if it names one."""
    if isinstance(data, str):
        return [data]
    return [data["images"]] if data and "_target_" not in data else []
