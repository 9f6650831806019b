"""The keys of a recipe that its artifacts share: the weights, the model, and how to run it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from weightsmith.schema.base import AXIS, DTYPE, UNORDERED, Data, FilePath, Options, Step, Target, doc
from weightsmith.schema.dims import DimSize, SizeRange, with_operands
from weightsmith.schema.kind import SampleFiles
from weightsmith.schema.source import Source

Axis = Annotated[int, doc("A fixed size.", ge=0)] | Annotated[str, AXIS]
Tolerance = Annotated[float, msgspec.Meta(ge=0)]
Length = Annotated[int, doc("A length.", ge=1)]
Dims = Annotated[dict[str, DimSize | tuple[DimSize, ...] | SizeRange | str], UNORDERED]
InputDType = Literal[
    "float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]

# The keys that make the model, and those that say how it is run and compared.
MODEL_KEYS = ("model", "load", "prepare", "seed", "threads")
RUN_KEYS = ("call", "inputs", "dims", "outputs", "graphs", "seed", "threads")
# The output that `check.cosine` looks at, if a model has it.
SENTENCE_EMBEDDING = "sentence_embedding"


class Images(Options, frozen=True):
    """An input's `data` from image files, with the usual preprocessing."""

    images: Annotated[FilePath, doc("A glob of image files.")]
    resize: Annotated[Length | None, doc("The length of the shorter side after scaling.")] = None
    crop: Annotated[Length | None, doc("The side of the centre square that is kept.")] = None
    mean: Annotated[tuple[float, ...], doc("Subtracted per channel from values in [0, 1].")] = (0.0,)
    std: Annotated[tuple[float, ...], doc("Divides each channel after that.")] = (1.0,)


class Audio(Options, frozen=True):
    """An input's `data` from sound files, as waveforms from -1 to 1."""

    audio: Annotated[FilePath, doc("A glob of sound files, such as WAV, FLAC, Ogg or MP3.")]
    rate: Annotated[int, doc("The model's sampling rate, which the files are resampled to.", ge=1, le=10**6)]


class Input(Options, frozen=True):
    """A tensor, a constant, or a tuple, list or dict of further inputs."""

    shape: Annotated[
        tuple[Axis, ...] | None, doc("Numbers, names of dimensions, and arithmetic on them.")
    ] = None
    dtype: Annotated[InputDType, DTYPE, doc("The element type.")] = "float32"
    range: Annotated[tuple[float, ...] | None, doc("Uniform values from low up to, but not, high.")] = None
    data: Annotated[Data | None, doc("Real samples, along the first axis.")] = None
    fill: Annotated[float | str | None, doc("Every element: a number, or a dimension's size.")] = None
    value: Annotated[Any, doc("A constant, which the call gets and the file doesn't.")] = msgspec.UNSET
    tuple_: Annotated["tuple[Input, ...] | None", doc("Nested inputs.")] = msgspec.field(
        name="tuple", default=None
    )
    list_: Annotated["tuple[Input, ...] | None", doc("Nested inputs.")] = msgspec.field(
        name="list", default=None
    )
    dict_: Annotated["dict[str, Input] | None", doc("Nested inputs, by key.")] = msgspec.field(
        name="dict", default=None
    )

    def __post_init__(self) -> None:
        forms = [form is not None for form in (self.shape, self.tuple_, self.list_, self.dict_)]
        if sum([*forms, self.is_constant]) != 1:
            raise ValueError("give one of shape (a tensor), value (a constant), tuple, list and dict")
        given = [key for key in ("range", "data", "fill") if getattr(self, key) is not None]
        if self.shape is None and (given or self.dtype != "float32"):
            key = given[0] if given else "dtype"
            raise ValueError(f"{key} describes a tensor, so it needs shape")
        if self.range is not None and (len(self.range) != 2 or self.range[0] > self.range[1]):
            raise ValueError("range must be [low, high]")
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        if isinstance(self.fill, float) and "float" not in self.dtype and not self.fill.is_integer():
            raise ValueError(f"fill is {self.fill}, which {self.dtype} can't hold")

    @property
    def is_constant(self) -> bool:
        return self.value is not msgspec.UNSET

    @property
    def axes(self) -> tuple[int | str, ...]:
        """The shape, or no axes if this is not a tensor."""
        return self.shape or ()

    @property
    def children(self) -> "dict[str, Input]":
        """The nested inputs by key, or by position for a tuple or a list."""
        if self.dict_:
            return self.dict_
        items = self.tuple_ or self.list_ or ()
        return {str(index): item for index, item in enumerate(items)}

    def tensors(self, name: str) -> "Iterator[tuple[str, Input]]":
        """The tensors in it, in order, under names like `state.0`."""
        if self.shape is not None:
            yield name, self
        for key, child in self.children.items():
            yield from child.tensors(f"{name}.{key}")


class Output(Options, frozen=True):
    """One entry of `outputs`, when that is a mapping."""

    shape: Annotated[
        tuple[Axis, ...] | None, doc("Numbers, names of dimensions, and arithmetic on them.")
    ] = None
    at: Annotated[str | None, doc("Where it is in the result; / separates levels.")] = None
    feeds: Annotated[
        str | tuple[str, ...] | None, doc("The input that it becomes in the next step, or GRAPH.INPUT.")
    ] = None
    class_axis: Annotated[int | None, doc("The axis of the classes, for top1 and accuracy.")] = None
    compare: Annotated[
        Literal["values", "labels", "rows", "metric", "intermediate"] | None,
        doc("How it is compared with the source's."),
    ] = None
    tolerance: Annotated[Tolerance | None, doc("Replaces check.tolerance for this output.")] = None

    @property
    def fed_inputs(self) -> tuple[str, ...]:
        """What `feeds` names."""
        if isinstance(self.feeds, str):
            return (self.feeds,)
        return self.feeds or ()


Outputs = tuple[str, ...] | dict[str, Output]


class Link(msgspec.Struct, frozen=True):
    """An output of one graph that becomes an input of another."""

    graph: str
    output: str
    to_graph: str
    to_input: str


class Load(Options, frozen=True):
    """The `load` key: which differences between the checkpoint and the model are allowed."""

    allow_missing: Annotated[tuple[str, ...], doc("Globs of tensors that the checkpoint may lack.")] = ()
    allow_unexpected: Annotated[tuple[str, ...], doc("Globs of tensors that the model may lack.")] = ()


class GraphSpec(Options, frozen=True):
    """One entry of `graphs`: one call of the model, with its inputs and outputs."""

    inputs: Annotated[dict[str, Input], doc("The graph's inputs, in order.")]
    call: Annotated[str | None, doc("The method or submodule to run.")] = None
    dims: Annotated[Dims, doc("Merged over the recipe's dims.")] = {}  # noqa: RUF012
    outputs: Annotated[Outputs, doc("The outputs' names, in order.")] = ()


class ModelSpec(Options, frozen=True):
    """A recipe without its artifacts: the weights, the model, and how the model is called."""

    source: Annotated[
        Source | Literal["model"], doc("The checkpoint, or `model` for the constructor's weights.")
    ]
    kind: Annotated[
        str | dict[str, Any] | None, doc("The library that supplies the model, its inputs and its outputs.")
    ] = None
    model: Annotated[Target | None, doc("A class or function that returns the module.")] = None
    call: Annotated[str | None, doc("The method or submodule to run.")] = None
    load: Annotated[Load, doc("Exceptions to strict loading.")] = Load()
    prepare: Annotated[
        tuple[Step, ...], doc("Steps after loading: a method's name, or a function that takes the model.")
    ] = ()
    inputs: Annotated[dict[str, Input], doc("The model's inputs, in order.")] = {}  # noqa: RUF012
    dims: Annotated[Dims, doc("The sizes of named dimensions.")] = {}  # noqa: RUF012
    outputs: Annotated[Outputs, doc("The outputs' names, in order.")] = ()
    graphs: Annotated[dict[str, GraphSpec], doc("Several graphs of the model, by name.")] = {}  # noqa: RUF012
    samples: Annotated[SampleFiles | None, doc("Real samples, for the kind's own preprocessing.")] = None
    labels: Annotated[FilePath | None, doc("Each sample's class: a .npy file, `folders` or a column.")] = None
    seed: Annotated[int, doc("Set before the model is made and before each call.", ge=0, lt=2**32)] = 0
    threads: Annotated[
        int,
        doc("Threads that export and calibrate; bytes depend on the number. Checks take every core.", ge=1),
    ] = 1
    deps: Annotated[
        tuple[FilePath, ...] | None,
        doc("Globs of files that the model's code reads and that are not detected."),
    ] = None

    @property
    def kind_name(self) -> str:
        """The name of the recipe's kind, or the empty string."""
        if isinstance(self.kind, dict):
            name: str = self.kind["name"]
            return name
        return self.kind or ""

    @property
    def source_needs_config(self) -> bool:
        """Whether the weights depend on the config.json beside the checkpoint."""
        return isinstance(self.source, Source) and (bool(self.source.lora) or "scales" in self.source.fold)

    @property
    def norm_folds(self) -> tuple[str, ...]:
        """The kinds of norm in `source.fold`."""
        return self.source.norm_folds if isinstance(self.source, Source) else ()

    @property
    def has_model_files(self) -> bool:
        """Whether files beside the checkpoint, such as config.json, belong to the recipe."""
        return self.kind is not None or self.source_needs_config

    @property
    def has_model(self) -> bool:
        """Whether the recipe can make a module, with `model` or through its kind."""
        return self.model is not None or self.kind is not None

    @property
    def runnable(self) -> bool:
        """Whether outputs can be computed, and so compared."""
        return self.has_model and bool(self.inputs or self.graphs)

    @property
    def tensors(self) -> dict[str, Input]:
        """The inputs as an exported graph has them: flat, in order, and without the constants."""
        return {name: leaf for key, spec in self.inputs.items() for name, leaf in spec.tensors(key)}

    @property
    def named_dims(self) -> list[str]:
        """The dimensions that the inputs use, in order of first use."""
        used = (axis for spec in self.tensors.values() for axis in (*spec.axes, spec.fill))
        return with_operands((axis for axis in used if isinstance(axis, str)), self.dims)

    @property
    def feeds(self) -> dict[str, str]:
        """For each output that is recurrent state, the input that it becomes in the next step."""
        tensors = self.tensors
        return {name: fed for name in self.outputs for fed in self.output(name).fed_inputs if fed in tensors}

    @property
    def links(self) -> list[Link]:
        """How its graphs connect."""
        graphs = self.by_graph()
        inputs = {f"{graph}.{name}": (graph, name) for graph in self.graphs for name in graphs[graph].tensors}
        links = []
        for graph, spec in graphs.items():
            for output in spec.outputs:
                for fed in spec.output(output).fed_inputs:
                    if fed in inputs and fed not in spec.tensors:
                        links.append(Link(graph, output, *inputs[fed]))
        return links

    @property
    def tolerances(self) -> dict[str, float]:
        """The tolerance of each output that has its own. Those of `graphs` are named GRAPH.OUTPUT."""
        tolerances = {}
        for graph, spec in self.by_graph().items():
            for name in spec.outputs:
                if (tolerance := spec.output(name).tolerance) is not None:
                    tolerances[f"{graph}.{name}" if graph else name] = tolerance
        return tolerances

    @property
    def size_ranges(self) -> dict[str, SizeRange]:
        """The dimensions of its inputs whose sizes the recipe limits."""
        dims = {name: self.dims.get(name) for name in self.named_dims}
        return {name: size for name, size in dims.items() if isinstance(size, SizeRange) and size.limits}

    @property
    def data_files(self) -> list[str]:
        """The paths and globs of all samples."""
        files = []
        for graph in self.by_graph().values():
            for tensor in graph.tensors.values():
                files += data_files(tensor.data)
        if self.samples:
            files.append(self.samples.path)
        return files

    @property
    def label_files(self) -> list[str]:
        """The file that `labels` names, if it names a file and not a column or `folders`."""
        if self.labels and self.labels.lower().endswith((".npy", ".npz")):
            return [self.labels]
        return []

    def output(self, name: str) -> Output:
        """The keys of an output. One that is only named has the defaults."""
        if isinstance(self.outputs, dict):
            return self.outputs.get(name, Output())
        return Output()

    def by_graph(self) -> "dict[str, ModelSpec]":
        """A spec for each graph, as if it were the only one. The recipe's own `inputs` make the graph ''."""
        specs = {}
        if self.inputs or not self.graphs:
            specs[""] = msgspec.structs.replace(self, graphs={})
        for name, graph in self.graphs.items():
            specs[name] = msgspec.structs.replace(self, graphs={}, **msgspec.structs.asdict(graph))
        return specs


def only_sets_tolerances(outputs: Outputs | None) -> bool:
    """Whether these `outputs` say nothing else. They then add to other outputs, and don't replace them."""
    if not outputs or not isinstance(outputs, dict):
        return False
    return all(
        each.tolerance is not None and each == Output(tolerance=each.tolerance) for each in outputs.values()
    )


def with_tolerances(outputs: Outputs, tolerances: Mapping[str, float | None]) -> Outputs:
    """The outputs, with these tolerances for those that they name."""
    if tolerances.keys().isdisjoint(outputs):
        return outputs
    keys = dict(outputs) if isinstance(outputs, dict) else dict.fromkeys(outputs, Output())
    for name in keys.keys() & tolerances.keys():
        keys[name] = msgspec.structs.replace(keys[name], tolerance=tolerances[name])
    return keys


def data_files(data: Data | None) -> list[str]:
    """The path or glob that `data` reads, if it names one."""
    if isinstance(data, str):
        return [data]
    if data and "_target_" not in data:
        return [data["audio"] if "audio" in data else data["images"]]
    return []
