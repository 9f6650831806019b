"""How a tensor's values follow from stored ones, and computing them when they are needed.

An expression never changes, and keeps no values but the constants that it was given. Most can also compute
any run of their elements alone, so that a weight of any size can be used a block at a time.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from weightsmith.memory import trim_heap
from weightsmith.models.torch_internals import map_leaves
from weightsmith.models.value_flow import leaves
from weightsmith.tensors.tensor import Array, Tensor

aten = torch.ops.aten
CPU = torch.device("cpu")
# Freed memory goes back to the system each time that this many elements have been read.
_TRIM_AFTER = 1 << 25
# Kernels that give the same elements, in another type or place.
COPIES = (aten.clone.default, aten._to_copy.default)
JOINS = (aten.cat.default, aten.stack.default)


class Expression:
    """A tensor that can be computed. `meta` has its shape, strides and dtype."""

    # Equal for two expressions that are computed in the same way.
    key: Hashable
    # Whether `elements` computes about as little as it returns.
    is_sliceable = False
    # Whether runs must be asked for in order, by one thread at a time.
    is_sequential = False
    # Whether `value` gives a tensor that nobody else has.
    is_fresh = True
    # About how many kernels each element goes through.
    depth = 1

    def __init__(self, meta: torch.Tensor, device: torch.device) -> None:
        self.meta = meta
        self.device = device
        self.key = self

    def value(self) -> torch.Tensor:
        """The whole tensor, with the strides of `meta`."""
        raise NotImplementedError

    def elements(self, start: int, stop: int) -> torch.Tensor:
        """A run of the elements in C order, as a vector that must not be changed."""
        return self.value().reshape(-1)[start:stop]

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """A run of indices of the first axis."""
        width = self.meta.numel() // len(self.meta)
        return self.elements(start * width, stop * width).view(stop - start, *self.meta.shape[1:])

    def writable(self) -> torch.Tensor:
        """As `value`, for a caller that changes it."""
        value = self.value()
        if self.is_fresh:
            return value
        return value.clone()


class Stored(Expression):
    """One of our lazy tensors. If it can only be read in order, it goes on where its last run ended."""

    is_sliceable = True
    _read_since_trim = 0

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(
            torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="meta"), CPU
        )
        self._tensor = tensor
        self.is_sequential = not tensor.is_seekable
        self._chunks: Iterator[Array] = iter(())
        # The last chunk that was read, and the index of its first element.
        self._chunk: Array | None = None
        self._first = 0

    def value(self) -> torch.Tensor:
        self._count(self._tensor.size)
        return torch.from_numpy(self._tensor.array()).view(self.meta.dtype)

    def elements(self, start: int, stop: int) -> torch.Tensor:
        self._count(stop - start)
        if self._tensor.is_seekable:
            return torch.from_numpy(self._tensor.elements(start, stop)).view(self.meta.dtype)
        if self._chunk is None or start < self._first:
            self._chunks = self._tensor.chunks()
            self._chunk, self._first = next(self._chunks), 0
        run = torch.empty(stop - start, dtype=self.meta.dtype)
        target = run.view(torch.uint8).numpy().view(self._chunk.dtype)
        while True:
            end = self._first + self._chunk.size
            if end > start:
                piece = self._chunk[max(start - self._first, 0) : stop - self._first]
                at = max(self._first - start, 0)
                target[at : at + piece.size] = piece
            if end >= stop:
                break
            self._chunk, self._first = next(self._chunks), end
        if stop == self._tensor.size:
            # This closes its file.
            self._chunks, self._chunk = iter(()), None
        return run

    @classmethod
    def _count(cls, elements: int) -> None:
        """glibc often can't use the hole that a freed block leaves, so its heap would grow with the model."""
        cls._read_since_trim += elements
        if cls._read_since_trim > _TRIM_AFTER:
            cls._read_since_trim = 0
            trim_heap()


class Held(Expression):
    """A tensor that is in memory, and that nobody changes."""

    is_fresh = False

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        super().__init__(meta_like(tensor), tensor.device)
        self.is_sliceable = tensor.is_contiguous()

    def value(self) -> torch.Tensor:
        return self._tensor


class View(Expression):
    """The memory of `base`, seen through the strides, offset and dtype of `meta`."""

    is_fresh = False

    def __init__(self, base: Expression, meta: torch.Tensor) -> None:
        super().__init__(meta, base.device)
        self._base = base
        self._offset = int(meta.storage_offset())
        self._reads_a_run = base.is_sliceable and base.meta.dtype == meta.dtype and bool(meta.numel())
        self.is_sliceable = self._reads_a_run and meta.is_contiguous()
        self.key = base.key, meta.shape, meta.stride(), self._offset, meta.dtype
        self.depth = base.depth
        self.is_sequential = base.is_sequential

    def value(self) -> torch.Tensor:
        if not self._reads_a_run:
            return seen_as(self._base.value(), self.meta)
        shape, strides = self.meta.shape, self.meta.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return self._base.elements(self._offset, self._offset + span).as_strided(shape, strides)

    def elements(self, start: int, stop: int) -> torch.Tensor:
        if not self.is_sliceable:
            return super().elements(start, stop)
        return self._base.elements(self._offset + start, self._offset + stop)


class Call:
    """A kernel with its arguments, among which expressions stand for the tensors."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.kernel = kernel
        self.args = args
        self.kwargs = kwargs
        arguments = list(leaves([args, kwargs]))
        self.operands = [each for each in arguments if isinstance(each, Expression)]
        keys = (each.key if isinstance(each, Expression) else repr(each) for each in arguments)
        self.key: Hashable = (kernel, *kwargs, *keys)
        self.is_sequential = any(operand.is_sequential for operand in self.operands)
        # For a kernel that draws random numbers, the generator's state before it does.
        self._generator_state: torch.Tensor | None = None

    def keep_generator_state(self) -> None:
        """Make each run draw the numbers that one would draw now."""
        self._generator_state = torch.get_rng_state()
        self.key = self
        self.is_sequential = True

    def run(self, compute: Any = lambda operand: operand.value()) -> Any:
        """Call the kernel on what `compute` gives for each operand."""
        args, kwargs = map_leaves(Expression, compute, (self.args, self.kwargs))
        if self._generator_state is None:
            return self.kernel(*args, **kwargs)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._generator_state)
            return self.kernel(*args, **kwargs)

    def is_by_rows(self, result: torch.Tensor) -> bool:
        """Whether each row of the result needs only the same row of the operands that have one."""
        is_pointwise = torch.Tag.pointwise in self.kernel.tags and self._generator_state is None
        return is_pointwise and all(each.is_sliceable for each in self.operands if has_rows(each, result))


class Computed(Expression):
    """The result of a kernel that changes none of its arguments."""

    def __init__(self, call: Call, meta: torch.Tensor, device: torch.device) -> None:
        super().__init__(meta, device)
        self._call = call
        self.key = call.key
        self.is_sequential = call.is_sequential
        depths = [operand.depth for operand in call.operands]
        self.depth = 1 + (max(depths) if call.kernel in JOINS else sum(depths))
        if call.kernel in (*COPIES, *JOINS, aten.mm.default):
            # A product's second operand is needed whole.
            sliced = call.operands[:1] if call.kernel is aten.mm.default else call.operands
            self.is_sliceable = all(operand.is_sliceable for operand in sliced)
        else:
            self.is_sliceable = call.is_by_rows(meta)
        self.is_sliceable &= meta.is_contiguous() and meta.ndim > 0

    def value(self) -> torch.Tensor:
        result: torch.Tensor = self._call.run()
        if result.stride() == self.meta.stride():
            return result
        return torch.empty_like(self.meta, device=result.device).copy_(result)

    def elements(self, start: int, stop: int) -> torch.Tensor:
        kernel = self._call.kernel
        if not self.is_sliceable:
            return super().elements(start, stop)
        if kernel in COPIES:
            return self._call.operands[0].elements(start, stop).to(self.device, self.meta.dtype)
        if kernel in JOINS:
            return self._joined(start, stop)
        first, last, skipped = _rows_around(self.meta, start, stop)
        if kernel is aten.mm.default:
            left, right = self._call.operands
            result = left.rows(first, last) @ right.value()
        else:
            result = self._call.run(lambda operand: _rows_for(operand, self.meta, first, last))
        return result.reshape(-1)[skipped : skipped + stop - start]

    def _joined(self, start: int, stop: int) -> torch.Tensor:
        """In C order, the parts take turns: each has a run for each index of the axes before the join."""
        args = self._call.args
        axis = (args[1] if len(args) > 1 else 0) % self.meta.ndim
        turns = math.prod(self.meta.shape[:axis])
        per_turn = self.meta.numel() // turns
        pieces = []
        for turn in range(start // per_turn, -(-stop // per_turn)):
            at = turn * per_turn
            for part in self._call.operands:
                length = part.meta.numel() // turns
                low, high = max(start - at, 0), min(stop - at, length)
                if low < high:
                    piece = part.elements(turn * length + low, turn * length + high)
                    pieces.append(piece.to(self.meta.dtype))
                at += length
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class Changed(Expression):
    """`base`, after a kernel has written to `target`, which is one of its operands and a view of `base`."""

    def __init__(self, base: Expression, target: Expression, call: Call) -> None:
        super().__init__(base.meta, base.device)
        self._base = base
        self._target = target
        self._call = call
        self.depth = 1 + sum(operand.depth for operand in call.operands)
        self.is_sequential = call.is_sequential
        self.is_sliceable = target is base and base.is_sliceable and call.is_by_rows(base.meta)

    def value(self) -> torch.Tensor:
        whole = self._base.writable()
        target = seen_as(whole, self._target.meta)
        self._call.run(lambda operand: target if operand is self._target else operand.value())
        return whole

    def elements(self, start: int, stop: int) -> torch.Tensor:
        if not self.is_sliceable:
            return super().elements(start, stop)
        first, last, skipped = _rows_around(self.meta, start, stop)
        target = self._base.rows(first, last).clone()
        self._call.run(lambda each: target if each is self._base else _rows_for(each, self.meta, first, last))
        return target.reshape(-1)[skipped : skipped + stop - start]


class Mapped(Expression):
    """What a function makes of the same rows of each operand."""

    def __init__(
        self, function: Callable[..., torch.Tensor], operands: Sequence[Expression], like: Expression
    ) -> None:
        super().__init__(like.meta.contiguous(), like.device)
        self._function = function
        self._operands = operands
        self.is_sliceable = all(operand.is_sliceable for operand in operands)
        self.is_sequential = any(operand.is_sequential for operand in operands)

    def value(self) -> torch.Tensor:
        return self._function(*(operand.value() for operand in self._operands)).contiguous()

    def elements(self, start: int, stop: int) -> torch.Tensor:
        first, last, skipped = _rows_around(self.meta, start, stop)
        rows = self._function(*(operand.rows(first, last) for operand in self._operands))
        return rows.reshape(-1)[skipped : skipped + stop - start]


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor without values that has this one's shape, strides and dtype."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def seen_as(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """The view of `base` that has the layout of `view`, whose offset counts from the start of `base`."""
    offset = int(base.storage_offset()) * base.element_size() // view.element_size() + view.storage_offset()
    empty = torch.empty(0, dtype=view.dtype, device=base.device)
    return empty.set_(base.untyped_storage(), offset, view.shape, view.stride())


def has_rows(operand: Expression, result: torch.Tensor) -> bool:
    """Whether the operand has the result's first axis, and isn't broadcast along it."""
    return operand.meta.ndim == result.ndim > 0 and len(operand.meta) == len(result)


def _rows_for(operand: Expression, result: torch.Tensor, first: int, last: int) -> torch.Tensor:
    if has_rows(operand, result):
        return operand.rows(first, last)
    return operand.value()


def _rows_around(meta: torch.Tensor, start: int, stop: int) -> tuple[int, int, int]:
    """The range of rows that holds a run of elements, and how many of its elements come before the run."""
    width = meta.numel() // len(meta)
    return start // width, -(-stop // width), start % width
