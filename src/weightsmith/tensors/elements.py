"""Operations on a tensor's chunks: reading their values, finding zeros, and gathering or scattering elements.

Zeros are found and made through bit patterns, which is exact and fast for every dtype, and tells a float's
+0 from its -0.0.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from weightsmith.tensors.dtypes import BFLOAT16, DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor

# Says which of a chunk's elements are kept.
Keeps = Callable[[Array], Array]


class ZeroCount(NamedTuple):
    """How many of a tensor's elements are +0, and how many are -0.0."""

    positive: int
    negative: int

    @property
    def total(self) -> int:
        return self.positive + self.negative


class Cursor:
    """Reads a tensor in runs of any length."""

    def __init__(self, tensor: Tensor) -> None:
        self._chunks = tensor.chunks()
        self._rest: Array = np.empty(0, tensor.dtype.storage)

    def take(self, count: int) -> Array:
        """The next `count` elements, or fewer where the tensor ends."""
        parts = []
        while count > self._rest.size:
            following = next(self._chunks, None)
            if following is None:
                break
            parts.append(self._rest)
            count -= self._rest.size
            self._rest = following
        head, self._rest = self._rest[:count], self._rest[count:]
        if not parts:
            return head
        return np.concatenate([*parts, head])

    def skip(self, count: int) -> None:
        """Move past `count` elements without holding them all in memory."""
        for start in range(0, count, CHUNK):
            self.take(min(CHUNK, count - start))


def bits(chunk: Array) -> Array:
    """The chunk as unsigned integers of the same width, which is at most eight bytes."""
    return chunk.view(f"<u{chunk.itemsize}")


def has_zero(dtype: DType) -> bool:
    """Whether all bits clear means zero. e8m0 holds only powers of two."""
    return dtype.name != "float8_e8m0fnu"


def negative_zero(dtype: DType) -> int | None:
    """The bits of -0.0, where the dtype has one. The fnuz types use them for NaN."""
    if not dtype.is_floating or not has_zero(dtype) or dtype.name.endswith("fnuz"):
        return None
    return 1 << (8 * dtype.itemsize - 1)


def keep_where(chunk: Array, kept: Array) -> Array:
    """A copy with +0 wherever `kept` is false. Multiplying the values would leave -0.0 and NaN."""
    if chunk.dtype.kind == "c":
        return np.where(kept, chunk, 0)
    # Unlike np.where, this has no branch to mispredict.
    product: Array = bits(chunk) * kept
    return product.view(chunk.dtype)


def values(chunk: Array, dtype: DType) -> Array:
    """The chunk itself where NumPy has its dtype, and otherwise its exact values as float32."""
    if dtype.is_native:
        return chunk
    if dtype is BFLOAT16:
        widened: Array = chunk.astype(np.uint32) << np.uint32(16)
        return widened.view(np.float32)
    looked_up: Array = _float8_table(dtype.name)[chunk]
    return looked_up


def count_zeros(tensor: Tensor) -> ZeroCount:
    """Count the zeros of each sign, in one pass over the tensor."""
    if not has_zero(tensor.dtype):
        return ZeroCount(0, 0)
    positive = negative = 0
    sign = negative_zero(tensor.dtype)
    for chunk in tensor.chunks():
        positive += chunk.size - int(np.count_nonzero(any_bit_set(chunk)))
        if sign:
            negative += int(np.count_nonzero(bits(chunk) == sign))
    return ZeroCount(positive, negative)


def any_bit_set(chunk: Array) -> Array:
    """Where an element is anything but +0."""
    if chunk.itemsize > 8:
        return np.asarray(chunk.view("<u8").reshape(-1, 2).any(axis=1))
    return np.asarray(bits(chunk) != 0)


def not_zero(chunk: Array, dtype: DType) -> Array:
    """Where an element is neither +0 nor -0.0."""
    if sign := negative_zero(dtype):
        return any_bit_set(bits(chunk) & (sign - 1))
    return any_bit_set(chunk)


def kept_values(tensor: Tensor, keeps: Keeps) -> Iterator[Array]:
    """The elements that `keeps` selects, a chunk at a time."""
    for chunk in tensor.chunks():
        # compress is several times quicker than indexing by booleans.
        yield chunk.compress(keeps(chunk))


def kept_positions(tensor: Tensor, keeps: Keeps) -> Iterator[Array]:
    """The flat indices of the elements that `keeps` selects, a chunk at a time."""
    for number, chunk in enumerate(tensor.chunks()):
        yield np.flatnonzero(keeps(chunk)) + number * CHUNK


def scatter(dtype: DType, size: int, entries: Iterable[tuple[Array, Array]]) -> Iterator[Array]:
    """A dense tensor's chunks, from runs of positions and their values. Positions ascend, below `size`."""
    start = 0
    chunk = np.zeros(min(CHUNK, size), dtype.storage)
    for positions, elements in entries:
        while positions.size:
            inside = int(np.searchsorted(positions, start + chunk.size))
            chunk[positions[:inside] - start] = elements[:inside]
            positions, elements = positions[inside:], elements[inside:]
            if positions.size:
                yield chunk
                start += CHUNK
                chunk = np.zeros(min(CHUNK, size - start), dtype.storage)
    if size:
        yield chunk
    for later in range(start + CHUNK, size, CHUNK):
        yield np.zeros(min(CHUNK, size - later), dtype.storage)


@cache
def _float8_table(name: str) -> Array:
    """The float32 value of each of a float8 type's 256 bit patterns."""
    import ml_dtypes

    every_value: Array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    return every_value.astype(np.float32)
