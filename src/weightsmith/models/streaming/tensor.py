"""A torch tensor that has an expression in place of values, and making a model of such tensors.

To a model's code it is an ordinary tensor. Views, casts and writes only change the expression, and values are
computed where they meet an activation. So a library's own loader can rename, fuse, dequantize and tie the
weights without reading one, and a model may use a weight anywhere, not only in the module that owns it.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from weightsmith.errors import WeightsmithError
from weightsmith.models.streaming import passes
from weightsmith.models.streaming.expressions import (
    COPIES,
    CPU,
    JOINS,
    Call,
    Changed,
    Computed,
    Expression,
    Held,
    Mapped,
    Stored,
    View,
    aten,
    meta_like,
)
from weightsmith.models.torch_internals import (
    DispatchMode,
    decomposed,
    map_leaves,
    schema_of,
    without_modes,
    without_overrides,
    wrapper_tensor,
)
from weightsmith.models.value_flow import CallWatcher, TorchCall, takes_only_the_shape, tensors_in
from weightsmith.tensors.tensor import Tensor

# A tensor with fewer elements is held in memory.
SMALLEST = 1 << 15
# A deeper expression is computed and held. It comes from a loop, and may double with each round.
_DEEPEST = 200
# The elements of a tensor that `row_blocks` has in memory at a time.
_BLOCK = 1 << 22
_MOST_REPLACED_BYTES = 300_000_000
# These change a tensor's shape in place. Each has a counterpart without the underscore.
_RESHAPING = {"t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_"}


class CannotStreamError(WeightsmithError):
    """The model's code does something to a weight that needs it in memory."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"the model doesn't fit in memory, and can't be streamed, since its code {what}. "
            "Raise project.max_memory, or set `check: {run: false}`."
        )


class _ThreadState(threading.local):
    # In a block of `deferring`, the seed whose random numbers needn't be exact.
    arbitrary_seed: int | None = None
    is_computing = False


_state = _ThreadState()
# The values that a running model has given its weights, which have to stay in memory.
_replaced_weights: weakref.WeakSet[Held] = weakref.WeakSet()


@contextmanager
def _computing() -> Iterator[None]:
    """Around our own calls of torch, which give ordinary tensors and which nothing watches."""
    was_computing, _state.is_computing = _state.is_computing, True
    try:
        with without_modes(), torch.no_grad():
            yield
    finally:
        _state.is_computing = was_computing


@dataclass(eq=False)
class _Memory:
    """What a tensor shares with its views."""

    expression: Expression


class StreamedTensor(torch.Tensor):
    """A view of a `_Memory`, through the layout of `_meta`."""

    _memory: _Memory
    _meta: torch.Tensor
    place: passes.Place

    def __new__(cls, memory: _Memory, meta: torch.Tensor, place: passes.Place = ()) -> "StreamedTensor":
        # torch gives a view its base's version counter, which a tensor from inference mode can't take.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            tensor: StreamedTensor = wrapper_tensor(cls, meta, memory.expression.device)
        tensor._memory, tensor._meta, tensor.place = memory, meta, place
        return tensor

    @classmethod
    def of(cls, expression: Expression, place: passes.Place = ()) -> "StreamedTensor":
        return cls(_Memory(expression), expression.meta, place)

    @property
    def expression(self) -> Expression:
        """Its present values."""
        base = self._memory.expression
        if _layout(self._meta) == _layout(base.meta):
            return base
        return View(base, self._meta)

    @property
    def storage_key(self) -> Hashable:
        """What it has in common with its views, and with no other tensor."""
        return self._memory

    def saved(self) -> Callable[[], None]:
        """A function that undoes the writes to it from now on."""
        memory, expression = self._memory, self._memory.expression
        return lambda: setattr(memory, "expression", expression)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"StreamedTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "StreamedTensor":
        copy = StreamedTensor(_Memory(self._memory.expression), self._meta).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"_memory": vars(copy)["_memory"]})
        return copy  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        special = _SPECIAL_FUNCTIONS.get(function)
        with without_overrides():
            if special and (result := special(function, *args, **(kwargs or {}))) is not NotImplemented:
                return result
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(kernel, args, kwargs or {})


def streamed(tensor: Tensor) -> torch.Tensor:
    """One of our lazy tensors as one of torch's. A small one is read now."""
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name))
    with _computing():
        if tensor.size < SMALLEST:
            return Stored(tensor).value()
        return StreamedTensor.of(Stored(tensor))


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the same values."""
    if not isinstance(tensor, StreamedTensor):
        return tensor
    with _computing():
        return tensor.expression.writable()


def row_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's rows as ordinary tensors. Only a streamed one is cut into several."""
    if isinstance(tensor, StreamedTensor) and tensor.numel() > _BLOCK and tensor.expression.is_sliceable:
        return map(in_memory, _in_blocks(tensor))
    return iter([in_memory(tensor)])


def _in_blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tensor.detach(), max(_BLOCK * len(tensor) // tensor.numel(), 1))


def compute_by_rows(
    tensor: torch.Tensor, function: Callable[..., torch.Tensor], *operands: torch.Tensor
) -> None:
    """If a tensor is streamed, have a function give each block of its rows, from those of the operands."""
    if isinstance(tensor, StreamedTensor):
        with _computing():
            mapped = Mapped(function, _as_expressions(operands, {})[0], tensor.expression)
        tensor.data = StreamedTensor.of(mapped)


def number_weights(module: torch.nn.Module) -> None:
    """Give each streamed tensor of the model its place, so that a pass can go through them in order."""
    for index, owner in reversed(list(enumerate(module.modules()))):
        for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False)):
            if isinstance(tensor, StreamedTensor):
                tensor.place = (index,)


# Making a model.


def is_deferring() -> bool:
    """Whether this thread is in a block of `deferring`."""
    return _state.arbitrary_seed is not None


@contextmanager
def deferring(arbitrary_seed: int) -> Iterator[None]:
    """In the block, a large tensor that torch makes is streamed. So a constructor allocates no weights.

    Their random initial values aren't drawn either, which changes all later draws. So that is done only
    while torch's generator has `arbitrary_seed`. A model that sets its own seed gets exactly its numbers.
    """
    outer, _state.arbitrary_seed = _state.arbitrary_seed, arbitrary_seed
    try:
        with _DeferringKernels(), _FillingOrdinaryTensors():
            yield
    finally:
        _state.arbitrary_seed = outer


class _DeferringKernels(DispatchMode):
    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _state.is_computing:
            return kernel(*args, **(kwargs or {}))
        return _dispatch(kernel, args, kwargs or {})


class _FillingOrdinaryTensors(CallWatcher):
    """`tensor.data = streamed` can't make an ordinary tensor a streamed one, so it gets the values."""

    def handle(self, call: TorchCall) -> Any:
        if call.function == _SET_DATA and not isinstance(call.args[0], StreamedTensor):
            return call.function(call.args[0], in_memory(call.args[1]))
        return call.run()


# Kernels.


def _dispatch(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record the kernel in an expression if that saves memory, and else run it."""
    # In inference mode, torch hasn't yet decided whether such a call as `to` or `reshape` gives a view.
    if kernel.is_view or not is_deferring():
        with without_modes():
            if (result := decomposed(kernel, args, kwargs)) is not NotImplemented:
                return result
    with _computing():
        tensors = tensors_in([args, kwargs])
        written = _written_by(kernel, args, kwargs)
        if any(isinstance(tensor, StreamedTensor) for tensor in written):
            return _write(kernel, args, kwargs, written)
        if kernel.is_view and isinstance(args[0], StreamedTensor):
            return _view(kernel, args, kwargs)
        if not (written or kernel.is_view):
            if takes_only_the_shape(schema_of(kernel).name.partition("::")[2]):
                args, tensors = (_without_values(args[0]), *args[1:]), tensors[1:]
                kwargs = kwargs | {"device": kwargs.get("device") or args[0].device}
            if (result := _deferred(kernel, args, kwargs, tensors)) is not None:
                return result
        args, kwargs = map_leaves(StreamedTensor, _read, (args, kwargs))
        return kernel(*args, **kwargs)


def _read(tensor: StreamedTensor) -> torch.Tensor:
    return passes.serve(passes.Use(passes.whole, tensor.expression, tensor.place))


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    """For a streamed tensor, an ordinary one of its shape that takes no memory."""
    if not isinstance(tensor, StreamedTensor):
        return tensor
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _written_by(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = schema_of(kernel)
    if not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def _view(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, place = args[0], args[0].place
    views = kernel(base._meta, *args[1:], **kwargs)
    if any(view.is_conj() or view.is_neg() for view in tensors_in(views)):
        return kernel(base.expression.value(), *args[1:], **kwargs)
    if kernel is aten.select.int and args[1] == 0:
        place = (*place, args[2])
    return map_leaves(torch.Tensor, lambda view: StreamedTensor(base._memory, view, place), views)


def _deferred(kernel: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """The kernel's result as a streamed tensor. None if it is better computed now."""
    of_weights = [tensor for tensor in tensors if isinstance(tensor, StreamedTensor)]
    ordinary = [tensor for tensor in tensors if not isinstance(tensor, StreamedTensor)]
    if not is_deferring():
        # While the model runs, an ordinary tensor is an activation.
        is_cheap = kernel in (*COPIES, *JOINS) or torch.Tag.pointwise in kernel.tags
        if ordinary or not is_cheap or _draws(kernel):
            return None
    device = torch.device(kwargs.get("device") or (of_weights[0].device if of_weights else CPU))
    is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu for each in ordinary)
    if device.type == "meta" or not is_plain or kwargs.get("generator") is not None:
        return None
    meta = _meta_result(kernel, args, kwargs)
    if meta is None or meta.numel() < SMALLEST or 2 * sum(map(torch.numel, ordinary)) > meta.numel():
        return None
    computed = Computed(_record(kernel, args, kwargs), meta, device)
    return StreamedTensor.of(_shallow(computed), of_weights[0].place if of_weights else ())


def _meta_result(kernel: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The layout of the kernel's result. None unless that is one dense tensor whose shape is known."""
    if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in tensors_in([args, kwargs])):
        return None
    args, kwargs = map_leaves(torch.Tensor, meta_like, (args, kwargs))
    if any(argument.name == "device" for argument in schema_of(kernel).arguments):
        kwargs = kwargs | {"device": "meta"}
    try:
        result = kernel(*args, **kwargs)
    except Exception:
        # Its shape depends on values, or the kernel itself will say what is wrong.
        return None
    if isinstance(result, torch.Tensor) and result.is_meta and result.layout == torch.strided:
        return result
    return None


def _write(kernel: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> torch.Tensor:
    target = written[0]
    if kernel is aten.detach_.default:
        return target
    if kernel is aten.set_.source_Tensor and _layout(args[1]) == _layout(target):
        # Parametrizations do this to their own weight.
        assert isinstance(target, StreamedTensor)
        other = args[1] if isinstance(args[1], StreamedTensor) else StreamedTensor.of(Held(args[1]))
        target._memory, target._meta = other._memory, other._meta
        return target
    if len(written) > 1 or torch.Tag.inplace_view in kernel.tags or not isinstance(target, StreamedTensor):
        raise CannotStreamError(f"changes a weight with {kernel}")
    memory = target._memory
    base, before = memory.expression, target.expression
    if kernel is aten.copy_.default and before is base and _fills(args[1], target):
        # Loading: nothing is left of the constructor's values.
        source = args[1].expression if isinstance(args[1], StreamedTensor) else Held(args[1])
        call = Call(aten._to_copy.default, [source], {"dtype": target.dtype, "device": target.device})
        memory.expression = Computed(call, base.meta, base.device)
        return target
    args, kwargs = map_leaves(StreamedTensor, lambda each: before if each is target else each, (args, kwargs))
    if kwargs.get("generator") is not None:
        memory.expression = Held(Changed(base, before, Call(kernel, *_as_expressions(args, kwargs))).value())
    else:
        memory.expression = _shallow(Changed(base, before, _record(kernel, args, kwargs)))
    return target


def _fills(source: Any, target: torch.Tensor) -> bool:
    return isinstance(source, torch.Tensor) and source.shape == target.shape and not source.is_sparse


def _record(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """The call with its operands' present values. If it draws random numbers, the generator moves on."""
    call = Call(kernel, *_as_expressions(args, kwargs))
    if _draws(kernel):
        call.keep_generator_state()
        if torch.initial_seed() == _state.arbitrary_seed:
            torch.rand(())
        else:
            drawn_args, drawn_kwargs = map_leaves(Expression, Expression.writable, (call.args, call.kwargs))
            kernel(*drawn_args, **drawn_kwargs)
    return call


def _as_expressions(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def expression(tensor: torch.Tensor) -> Expression:
        if isinstance(tensor, StreamedTensor):
            return tensor.expression
        # A copy, since the tensor may be changed later. An expanded one stays small.
        return Held(tensor if 0 in tensor.stride() else tensor.clone())

    converted: tuple[Any, dict[str, Any]] = map_leaves(torch.Tensor, expression, (args, kwargs))
    return converted


def _draws(kernel: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in kernel.tags


def _shallow(expression: Expression) -> Expression:
    if expression.depth > _DEEPEST:
        return Held(expression.value())
    return expression


def _layout(meta: torch.Tensor) -> tuple[Any, ...]:
    return meta.shape, meta.stride(), meta.storage_offset(), meta.dtype


# Functions that don't go to a kernel, or that needn't read a weight whole. NotImplemented leaves it to torch.


def _linear(
    function: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Any:
    fits = weight.ndim == 2 and input.shape[-1:] == weight.shape[1:] and input.dtype == weight.dtype
    if not (fits and _is_plain_use(input, weight)) or input.device != weight.device:
        return NotImplemented
    assert isinstance(weight, StreamedTensor)
    size = input.numel() // weight.shape[1] * len(weight) * weight.element_size()
    result = passes.serve(passes.Use(passes.linear, weight.expression, weight.place, in_memory(input), size))
    if bias is not None:
        result += bias
    return result


def _embedding(function: Any, input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    if options.get("max_norm") is not None or input.is_floating_point() or not _is_plain_use(input, weight):
        return NotImplemented
    assert isinstance(weight, StreamedTensor)
    indices = in_memory(input)
    if indices.min() < 0 or indices.max() >= len(weight):
        raise IndexError("index out of range in self")
    return passes.serve(passes.Use(passes.embedding, weight.expression, weight.place, indices))


def _is_plain_use(input: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a weight meets an activation, and no autograd, autocast or transform has to see that."""
    is_watched = torch.is_grad_enabled() or torch.is_autocast_enabled(weight.device.type) or is_deferring()
    tangent = forward_ad.unpack_dual(input).tangent  # type: ignore[no-untyped-call]
    is_transformed = tangent is not None or torch.func.debug_unwrap(input) is not input
    is_dense = input.layout == torch.strided and not input.is_nested and input.numel() > 0
    return (
        isinstance(weight, StreamedTensor)
        and weight.numel() > 0
        and is_dense
        and not (is_watched or is_transformed)
    )


def _compare(function: Any, first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    pair = (first, second)
    is_sliceable = all(each.expression.is_sliceable for each in pair if isinstance(each, StreamedTensor))
    if first.shape != second.shape or first.numel() <= _BLOCK or not is_sliceable:
        return NotImplemented
    blocks = zip(*map(_in_blocks, pair), strict=True)
    return all(function(in_memory(left), in_memory(right), *args, **kwargs) for left, right in blocks)


def _set_data(function: Any, tensor: StreamedTensor, value: torch.Tensor) -> None:
    if not isinstance(value, StreamedTensor):
        with _computing():
            held = Held(value.contiguous())
            value = StreamedTensor.of(held)
        if not is_deferring():
            _replaced_weights.add(held)
            if sum(each.meta.nbytes for each in _replaced_weights) > _MOST_REPLACED_BYTES:
                raise CannotStreamError("replaces its weights with computed ones as it runs")
    function(tensor, value)
    tensor._memory, tensor._meta = value._memory, value._meta


def _reshape_in_place(function: Any, tensor: StreamedTensor, *args: Any, **kwargs: Any) -> StreamedTensor:
    _set_data(_SET_DATA, tensor, getattr(tensor.detach(), function.__name__[:-1])(*args, **kwargs))
    return tensor


def _with_values(function: Any, tensor: StreamedTensor, *args: Any, **kwargs: Any) -> Any:
    return function(in_memory(tensor), *args, **kwargs)


def _as_array(function: Any, tensor: StreamedTensor, *args: Any, **kwargs: Any) -> Any:
    """An ordinary tensor shares its memory with its array. This is a copy, so a write to it would be lost."""
    array = _with_values(function, tensor, *args, **kwargs)
    array.flags.writeable = False
    return array


def _address(function: Any, tensor: StreamedTensor) -> int:
    """Loaders compare addresses to find ties. Any other code would read the memory there."""
    if not is_deferring():
        raise CannotStreamError("asks for the address of a weight, as a kernel of its own does")
    return id(tensor._memory) + int(tensor.storage_offset())


_SET_DATA: Any = vars(torch.Tensor.__base__)["data"].__set__
_SPECIAL_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.linear: _linear,
    torch.nn.functional.embedding: _embedding,
    **dict.fromkeys([torch.equal, torch.Tensor.equal, torch.allclose, torch.Tensor.allclose], _compare),
    _SET_DATA: _set_data,
    **dict.fromkeys((getattr(torch.Tensor, name) for name in _RESHAPING), _reshape_in_place),
    **dict.fromkeys([torch.Tensor.numpy, torch.Tensor.__array__], _as_array),
    torch.Tensor.tolist: _with_values,
    torch.Tensor.data_ptr: _address,
    # It has no memory to move, and torch would crash.
    torch.Tensor.share_memory_: lambda function, tensor: tensor,
}
