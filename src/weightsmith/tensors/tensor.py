"""Tensors that know their dtype and shape, and yield their elements only when asked."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from weightsmith.tensors.dtypes import DTYPES, DType

Array = NDArray[Any]

# Elements per chunk: 1 MiB of float32, which stays in a core's cache from one stage to the next.
CHUNK = 1 << 18

# glibc gives freed chunks back to the kernel, and faulting them in again costs more than all our work on
# them. Once it has seen a larger block freed, it keeps them (mallopt(3), "dynamic mmap threshold").
np.empty(8 << 20, np.uint8)


# Tensor doesn't derive from ABC, because that makes isinstance several times slower.
class Tensor:
    """A lazy tensor. One object under two names is a tie; equal content in two objects is not."""

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Iterable[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)

    @abstractmethod
    def chunks(self) -> Iterator[Array]:
        """The elements in C order, as contiguous 1-D arrays of `dtype.storage`.

        Every chunk but the last has CHUNK elements, so the chunks of equally shaped tensors line up.
        The caller may keep a chunk but not write to it. Calls are independent, also across threads.
        """

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        """The bytes of each of some small tensors, as `chunks` gives them. A subclass may be quicker."""
        return [b"".join(chunk.view("u1").data for chunk in tensor.chunks()) for tensor in tensors]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.storage.itemsize

    def array(self) -> Array:
        """The whole tensor in a new array. Streaming code does not call this."""
        flat = np.empty(self.size, self.dtype.storage)
        self.copy_into(flat)
        return flat.reshape(self.shape)

    def copy_into(self, flat: Array) -> None:
        """Fill a 1-D array of the tensor's size."""
        start = 0
        for chunk in self.chunks():
            flat[start : start + chunk.size] = chunk
            start += chunk.size

    @property
    def is_seekable(self) -> bool:
        """Whether it has `elements`. Otherwise it can only be read from its start."""
        return False

    def elements(self, start: int, stop: int) -> Array:
        """A run of the elements in C order, in a new array."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


class ArrayTensor(Tensor):
    """A tensor that is already in memory."""

    __slots__ = ("_array",)

    def __init__(self, array: Array, dtype: DType | None = None) -> None:
        super().__init__(dtype or DTYPES[array.dtype.name], array.shape)
        self._array = np.asarray(array, self.dtype.storage)

    def chunks(self) -> Iterator[Array]:
        flat = np.ascontiguousarray(self._array).reshape(-1)
        for start in range(0, flat.size, CHUNK):
            yield flat[start : start + CHUNK]


class StreamTensor(Tensor):
    """A tensor whose elements a function yields, in contiguous 1-D pieces of any length."""

    __slots__ = ("_pieces",)

    def __init__(self, dtype: DType, shape: Iterable[int], pieces: Callable[[], Iterable[Array]]) -> None:
        super().__init__(dtype, shape)
        self._pieces = pieces

    def chunks(self) -> Iterator[Array]:
        return rechunk(self._pieces())


def rechunk(pieces: Iterable[Array], length: int = CHUNK) -> Iterator[Array]:
    """The same elements in runs of `length`. Pieces that already fit are not copied."""
    held: list[Array] = []
    count = 0
    for piece in pieces:
        while piece.size:
            head, piece = piece[: length - count], piece[length - count :]
            held.append(head)
            count += head.size
            if count == length:
                yield _concatenate(held)
                held = []
                count = 0
    if held:
        yield _concatenate(held)


def _concatenate(pieces: list[Array]) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces)
