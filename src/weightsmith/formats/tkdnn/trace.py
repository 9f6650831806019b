"""One run of the model, recorded as values that never change and the calls that made them.

Module hooks alone miss `+=` and functional calls, and take a subclass for its base. So the record is made
of torch's operators, and hooks only say which module each belongs to.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from weightsmith.errors import WeightsmithError
from weightsmith.models.analysis.module_calls import CallStack, ModuleCall, following_modules
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import flatten, name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import user_code
from weightsmith.models.torch_internals import DispatchMode, schema_of
from weightsmith.models.value_flow import leaves, tensors_in

# Not one of torch's operators: a tensor after a write to another view of its memory.
OVERLAY = "overlay"


@dataclass(eq=False)
class Value:
    """What a tensor held at one moment. A write to the tensor makes a new value."""

    data: torch.Tensor
    # Whether it depends on the model's inputs.
    varies: bool = False
    # The parameters that a value which doesn't vary is, or was computed from.
    parameters: tuple[str, ...] = ()
    # Its names in the model, if it is a parameter or a buffer.
    names: tuple[str, ...] = ()


@dataclass(eq=False)
class Call:
    """An operator applied to something that varies. Tensors among its arguments are Values."""

    # Such as `aten.add_.Tensor`.
    operator: str
    module: str
    arguments: dict[str, Any]
    outputs: list[Value]

    @property
    def type(self) -> str:
        """The operator's short name, the same in place or not: `add`."""
        if self.operator == OVERLAY:
            return OVERLAY
        name = self.operator.split(".")[1]
        # The underscores of a name such as `__and__` don't mean that it works in place.
        if name.endswith("__"):
            return name
        return name.removesuffix("_")

    @property
    def inputs(self) -> list[Value]:
        """The values among the arguments, in order."""
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Value)]


@dataclass(eq=False)
class Return:
    """What a module returned from its `count`th call: each tensor under its path in the result."""

    module: str
    count: int
    values: dict[str, Value]


@dataclass
class Trace:
    """The record of one run."""

    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    events: list[Call | Return] = field(default_factory=list)
    # The parameters that no operator read. Where that is all of a module's, the module stands for them.
    unused: list[str] = field(default_factory=list)
    # The module that was running, each time that Python code could read a value that depends on the inputs.
    value_readers: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        """The calls among the events, in order."""
        return [event for event in self.events if isinstance(event, Call)]


def trace_model(model: ModelRunner, inputs: Tensors) -> Trace:
    """Run the model once on these inputs, and record what it computes."""
    recorder = _TraceRecorder(model.module)
    trace = recorder.trace
    # The model may write to its inputs.
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    for name, copy in copies.items():
        trace.inputs[name] = recorder.add(copy, Value(inputs[name], varies=True))
    # Inference mode keeps operators whole: `linear` arrives as that, not as `t` and `addmm`.
    with model.isolated(), torch.inference_mode():
        with recorder.recording_modules(), user_code("running the model"), recorder:
            result = model.call(*copies.values())
        outputs = name_outputs(result, model.spec.outputs)
        trace.outputs = {name: recorder.value_of(tensor) for name, tensor in outputs.items()}
    trace.unused = _unused(model.module, recorder.used_parameters)
    return trace


def written_arguments(operator: Any) -> list[str]:
    """The names of the arguments that the operator changes in place."""
    arguments = schema_of(operator).arguments
    return [item.name for item in arguments if item.alias_info and item.alias_info.is_write]


@dataclass(frozen=True)
class _TensorLayout:
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_TensorLayout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class _Storage:
    """The values in one block of memory.

    Tensors are identified by their memory, since `x.data` and `x.detach()` are other objects for the same.
    """

    # Each view's value, and how many of the writes it includes.
    views: dict[_TensorLayout, tuple[Value, int]] = field(default_factory=dict)
    writes: list[tuple[_TensorLayout, Value]] = field(default_factory=list)


class _TraceRecorder(DispatchMode):
    """Fills in a `Trace` while the model runs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.trace = Trace()
        self.used_parameters: set[str] = set()
        self._model = model
        self._storages: dict[StorageWeakRef, _Storage] = {}
        self._stack = CallStack(ModuleCall("", model))
        self._return_counts: Counter[str] = Counter()
        # The call whose result is being recorded. Operators that run meanwhile are ours, not the model's.
        self._returning: ModuleCall | None = None

        parameters = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        for name, tensor in (parameters | buffers).items():
            if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
                value = self.value_of(tensor)
                value.names += (name,)
                if name in parameters:
                    value.parameters += (name,)

    @contextmanager
    def recording_modules(self) -> Iterator[None]:
        """For the length of the block, record which module runs each operator and what each returns."""
        with following_modules(self._model, on_leave=self._record_return) as stack:
            self._stack = stack
            yield

    def add(self, tensor: torch.Tensor, value: Value) -> Value:
        """Record that the tensor holds this value from now on."""
        storage = self._storage(tensor)
        storage.views[_TensorLayout.of(tensor)] = value, len(storage.writes)
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        """What the tensor holds now. One that no operator made is a constant."""
        storage = self._storage(tensor)
        view = _TensorLayout.of(tensor)
        if view not in storage.views:
            return self.add(tensor, Value(tensor.detach()))
        value, included = storage.views[view]
        later_writes = storage.writes[included:]
        if not later_writes:
            return value

        # Other views of its memory have been written to since.
        sources = [value, *(written for _, written in later_writes)]
        views = [view, *(where for where, _ in later_writes)]
        overlaid = self.add(tensor, _derived(tensor, sources))
        if overlaid.varies:
            arguments = {
                "tensors": sources,
                "offsets": [where.offset for where in views],
                "strides": [list(where.strides) for where in views],
            }
            self.trace.events.append(Call(OVERLAY, self._module_name, arguments, [overlaid]))
        return overlaid

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._returning:
            return func(*args, **kwargs)
        if func is torch.ops.aten.type_as.default:
            # `x.type_as(self.weight)` reads no weight.
            func = torch.ops.aten.to.dtype
            args = args[0], args[1].dtype
        named = _named_arguments(func, args, kwargs)
        if "dropout" in str(func) and named.get("train") is False:
            # Done in place, it would count as a write, and separate a convolution from its BatchNorm.
            return func(*args, **kwargs)

        arguments = {name: self._as_values(argument) for name, argument in named.items()}
        call = Call(str(func), self._module_name, arguments, [])
        written = tensors_in([named[name] for name in written_arguments(func)])
        for tensor in written:
            # A constant's value shares the tensor's memory, so it is copied before the tensor changes.
            before = self.value_of(tensor)
            if not before.varies:
                before.data = before.data.clone()
        result = func(*args, **kwargs)

        results = tensors_in(result)
        if _reveals_values(func, call, results):
            self.trace.value_readers.append(call.module)
        # `contiguous` and `float` often just return their argument.
        returns_argument = not written and len(results) == 1 and self._known(results[0]) in call.inputs
        if not returns_argument:
            self._record_results(call, results, written)
        return result

    @property
    def _module_name(self) -> str:
        """The module that an event belongs to."""
        return (self._returning or self._stack.innermost).name

    def _record_results(self, call: Call, results: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """Give the call its outputs, and add it to the trace if they depend on the model's inputs."""
        sources = call.inputs
        if not any(source.varies for source in sources) and _reads_only_metadata(call):
            sources = []
        self.used_parameters.update(name for source in sources for name in source.parameters)
        for tensor in results:
            value = _derived(tensor, sources)
            if any(tensor is other for other in written):
                self._storage(tensor).writes.append((_TensorLayout.of(tensor), value))
            call.outputs.append(self.add(tensor, value))
        if any(output.varies for output in call.outputs):
            self.trace.events.append(call)

    def _record_return(self, call: ModuleCall, result: Any) -> None:
        self._returning = call
        try:
            values = {path: self.value_of(tensor) for path, tensor in flatten(result)}
        finally:
            self._returning = None
        self._return_counts[call.name] += 1
        self.trace.events.append(Return(call.name, self._return_counts[call.name], values))

    def _as_values(self, argument: Any) -> Any:
        """The argument with a `Value` in place of each tensor."""
        if isinstance(argument, list | tuple):
            return [self._as_values(item) for item in argument]
        if isinstance(argument, torch.Tensor):
            return self.value_of(argument)
        return argument

    def _known(self, tensor: torch.Tensor) -> Value | None:
        """The value that was last recorded for the tensor, if any."""
        value, _ = self._storage(tensor).views.get(_TensorLayout.of(tensor), (None, 0))
        return value

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise WeightsmithError(
                f"'{self._module_name or 'the model'}' uses a sparse, nested or quantized tensor, "
                "and tkDNN has only dense ones"
            )
        # The weak reference frees the elements, but keeps a new storage from taking this one's identity.
        return self._storages.setdefault(StorageWeakRef(tensor.untyped_storage()), _Storage())  # type: ignore[no-untyped-call]


def _unused(model: torch.nn.Module, used: set[str]) -> list[str]:
    """See `Trace.unused`. The model itself never stands for its parameters."""
    modules_in_use = {name.rpartition(".")[0] for name in used} | {""}
    unused = []
    for name, _ in model.named_parameters():
        if name in used:
            continue
        module = name.rpartition(".")[0]
        if module in modules_in_use:
            unused.append(name)
        else:
            unused.append(module)
    return list(dict.fromkeys(unused))


def _reveals_values(operator: Any, call: Call, results: list[torch.Tensor]) -> bool:
    """Whether the call lets Python code read values that depend on the model's inputs."""
    # `item` and `if` give no tensor, a mask decides a shape, and `tolist` and `numpy` resolve first.
    reveals = not results or torch.Tag.dynamic_output_shape in operator.tags or call.type == "resolve_conj"
    return reveals and any(value.varies for value in call.inputs)


def _named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments by name. torch leaves out those that equal their defaults."""
    named = {}
    for position, item in enumerate(schema_of(operator).arguments):
        if position < len(args):
            named[item.name] = args[position]
        elif item.name in kwargs:
            named[item.name] = kwargs[item.name]
        elif item.name not in ("dtype", "layout", "memory_format"):
            # The schema gives the defaults of those three as bare numbers.
            named[item.name] = item.default_value
    return named


def _reads_only_metadata(call: Call) -> bool:
    """Whether it takes only a shape or a dtype from its argument, as `new_zeros` and `ones_like` do."""
    return call.type.startswith("new_") or call.type.endswith("_like")


def _derived(tensor: torch.Tensor, sources: list[Value]) -> Value:
    """The value of a tensor that has just been computed from `sources`."""
    # Copy it now, before an in-place ReLU or `+=` changes it.
    data = tensor.clone(memory_format=torch.contiguous_format)
    if any(source.varies for source in sources):
        return Value(data, varies=True)
    parameters = dict.fromkeys(name for source in sources for name in source.parameters)
    return Value(data, parameters=tuple(parameters))
