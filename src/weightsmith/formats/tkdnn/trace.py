"""One run of the model, recorded as values that never change and the calls that made them.

Module hooks alone miss `+=` and functional calls, and take a subclass for its base. So the record is made
of torch's operators, and hooks only say which module each belongs to.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import flatten, name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import user_code

# Not one of torch's operators: a tensor after a write to another view of its memory.
OVERLAY = "overlay"


@dataclass(eq=False)
class Value:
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
        name = self.operator.split(".")[1] if "." in self.operator else self.operator
        return name if name.endswith("__") else name.removesuffix("_")

    @property
    def inputs(self) -> list[Value]:
        return list(_leaves(list(self.arguments.values()), Value))


@dataclass(eq=False)
class Return:
    """What a module returned from its `count`th call: each tensor under its path in the result."""

    module: str
    count: int
    values: dict[str, Value]


@dataclass
class Trace:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    events: list[Call | Return] = field(default_factory=list)
    # The parameters that no operator read. Where that is all of a module's, the module stands for them.
    unused: list[str] = field(default_factory=list)
    # The module that was running, for each time that Python could see varying values.
    peeking: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]


def trace_model(model: ModelRunner, inputs: Tensors) -> Trace:
    recorder = _Recorder(model.module)
    trace = recorder.trace
    given = {name: tensor.clone() for name, tensor in inputs.items()}
    trace.inputs = {name: recorder.add(tensor, Value(inputs[name], True)) for name, tensor in given.items()}
    # Inference mode keeps operators whole: `linear` arrives as that, not as `t` and `addmm`.
    with model.isolated(), torch.inference_mode():
        with recorder.watching_modules(), user_code("running the model"), recorder:
            result = model.call(*given.values())
        outputs = name_outputs(result, model.spec.outputs)
        trace.outputs = {name: recorder.value_of(tensor) for name, tensor in outputs.items()}
    trace.unused = _unused(model.module, recorder.used)
    return trace


def _unused(model: torch.nn.Module, used: set[str]) -> list[str]:
    partly_used = {name.rpartition(".")[0] for name in used} | {""}
    owners = {name: name.rpartition(".")[0] for name, _ in model.named_parameters() if name not in used}
    return list(dict.fromkeys(name if owner in partly_used else owner for name, owner in owners.items()))


@dataclass(frozen=True)
class _View:
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_View":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class _Storage:
    """Tensors are known by their memory, since `x.data` and `x.detach()` are other objects for the same."""

    # Each view's value, and how many of the writes it includes.
    views: dict[_View, tuple[Value, int]] = field(default_factory=dict)
    writes: list[tuple[_View, Value]] = field(default_factory=list)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.used: set[str] = set()
        self._model = model
        self._storages: dict[StorageWeakRef, _Storage] = {}
        self._running = [""]
        self._counts: Counter[str] = Counter()
        self._in_hook = False
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, tensor in (parameters | dict(model.named_buffers(remove_duplicate=False))).items():
            if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
                value = self.value_of(tensor)
                value.names += (name,)
                value.parameters += (name,) if name in parameters else ()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes longer than the export.
        return False

    @contextmanager
    def watching_modules(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                # TorchScript takes no hooks, but its operators are still seen.
                if name and not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = partial(self._enter, name), partial(self._leave, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def add(self, tensor: torch.Tensor, value: Value) -> Value:
        storage = self._storage(tensor)
        storage.views[_View.of(tensor)] = value, len(storage.writes)
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        """What the tensor holds now. One that no operator made is a constant."""
        storage, view = self._storage(tensor), _View.of(tensor)
        if view not in storage.views:
            return self.add(tensor, Value(tensor.detach()))
        value, included = storage.views[view]
        if writes := storage.writes[included:]:
            sources = [value, *(written for _, written in writes)]
            views = [view, *(where for where, _ in writes)]
            value = self.add(tensor, _derived(tensor, sources))
            if value.varies:
                arguments = {
                    "tensors": sources,
                    "offsets": [where.offset for where in views],
                    "strides": [list(where.strides) for where in views],
                }
                self.trace.events.append(Call(OVERLAY, self._running[-1], arguments, [value]))
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_hook:
            return func(*args, **kwargs)
        if func is torch.ops.aten.type_as.default:
            # `x.type_as(self.weight)` reads no weight.
            func, args = torch.ops.aten.to.dtype, (args[0], args[1].dtype)
        given = _named_arguments(func, args, kwargs)
        if "dropout" in str(func) and given.get("train") is False:
            # Done in place, it would count as a write, and separate a convolution from its BatchNorm.
            return func(*args, **kwargs)
        arguments = {name: self._as_values(argument) for name, argument in given.items()}
        call = Call(str(func), self._running[-1], arguments, [])
        written = list(_leaves([given[name] for name in written_arguments(func)], torch.Tensor))
        for tensor in written:
            # A tensor from outside is held by reference, up to the moment that it changes.
            if not (before := self.value_of(tensor)).varies:
                before.data = before.data.clone()
        result = func(*args, **kwargs)

        results = list(_leaves(result, torch.Tensor))
        # `item` and `if` give no tensor, a mask decides a shape, and `tolist` and `numpy` resolve first.
        shows_values = (
            not results or torch.Tag.dynamic_output_shape in func.tags or call.type == "resolve_conj"
        )
        if shows_values and any(value.varies for value in call.inputs):
            self.trace.peeking.append(call.module)
        if not written and len(results) == 1 and self._known(results[0]) in call.inputs:
            # It returned its argument, as `contiguous` and `float` often do.
            return result
        sources = call.inputs
        if not any(source.varies for source in sources) and _reads_only_metadata(call):
            sources = []
        self.used.update(name for source in sources for name in source.parameters)
        for tensor in results:
            value = _derived(tensor, sources)
            if any(tensor is other for other in written):
                self._storage(tensor).writes.append((_View.of(tensor), value))
            call.outputs.append(self.add(tensor, value))
        if any(output.varies for output in call.outputs):
            self.trace.events.append(call)
        return result

    def _enter(self, name: str, module: torch.nn.Module, inputs: Any) -> None:
        self._running.append(name)

    def _leave(self, name: str, module: torch.nn.Module, inputs: Any, result: Any) -> None:
        self._in_hook = True
        try:
            values = {path: self.value_of(tensor) for path, tensor in flatten(result)}
        finally:
            self._in_hook = False
            self._running.pop()
        self._counts[name] += 1
        self.trace.events.append(Return(name, self._counts[name], values))

    def _as_values(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._as_values(item) for item in argument]
        return self.value_of(argument) if isinstance(argument, torch.Tensor) else argument

    def _known(self, tensor: torch.Tensor) -> Value | None:
        return self._storage(tensor).views.get(_View.of(tensor), (None, 0))[0]

    def _storage(self, tensor: torch.Tensor) -> _Storage:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise WeightsmithError(
                f"'{self._running[-1] or 'the model'}' uses a sparse, nested or quantized tensor, "
                "and tkDNN has only dense ones"
            )
        # The weak reference frees the elements, but keeps a new storage from taking this one's identity.
        return self._storages.setdefault(StorageWeakRef(tensor.untyped_storage()), _Storage())  # type: ignore[no-untyped-call]


def written_arguments(operator: Any) -> list[str]:
    """The names of the arguments that the operator changes in place."""
    return [item.name for item in operator._schema.arguments if item.alias_info and item.alias_info.is_write]


def _named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments by name. torch leaves out those that equal their defaults."""
    named = {}
    for position, item in enumerate(operator._schema.arguments):
        if position < len(args):
            named[item.name] = args[position]
        elif item.name in kwargs:
            named[item.name] = kwargs[item.name]
        elif item.name not in ("dtype", "layout", "memory_format"):
            # The schema gives the defaults of those three as bare numbers.
            named[item.name] = item.default_value
    return named


def _reads_only_metadata(call: Call) -> bool:
    return call.type.startswith("new_") or call.type.endswith("_like")


def _derived(tensor: torch.Tensor, sources: list[Value]) -> Value:
    # Copy it now, before an in-place ReLU or `+=` changes it.
    data = tensor.clone(memory_format=torch.contiguous_format)
    if any(source.varies for source in sources):
        return Value(data, varies=True)
    return Value(data, parameters=tuple(dict.fromkeys(name for s in sources for name in s.parameters)))


def _leaves(data: Any, kind: type) -> Iterator[Any]:
    if isinstance(data, kind):
        yield data
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _leaves(item, kind)
