"""Tensors that view a blob through an offset and strides, streamed in C order in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob, ReadAt, Scratch
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk

# Bytes read at once to pick a view's elements from.
WINDOW = 1 << 20
# Bytes of a transposed view that are put in order at once. Each block costs a pass over the storage.
BLOCK = 16 << 20
# A transposed view of more blocks than this goes through a temporary file, in two passes.
MOST_PASSES = 8

# A range of indices on each axis.
Box = tuple[range, ...]


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Sizes or strides as a file gives them."""
    if not isinstance(shape, tuple | list):
        raise Malformed("a tensor's shape is not a list")
    if len(shape) > limits.DIMENSIONS:
        raise PastLimit(limits.DIMENSIONS, "dimensions")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise Malformed("a tensor's shape or strides hold something other than sizes")
    if 0 in shape and math.prod(filter(None, shape)) >= 2**58:
        raise Malformed("a tensor's shape is impossibly large")
    return tuple(shape)


@lru_cache(1024)
def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class StoredTensor(Tensor):
    """`start` is in bytes; `strides` are in elements, and default to C order."""

    __slots__ = ("_big_endian", "_start", "_strides", "blob")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        blob: Blob,
        start: int = 0,
        strides: tuple[int, ...] | None = None,
        big_endian: bool = False,
    ) -> None:
        self.dtype, self.shape, self.blob = dtype, tuple(shape), blob
        self._start = start
        self._strides = None if strides is None or strides == c_strides(self.shape) else strides
        self._big_endian = big_endian
        size = math.prod(shape)
        span = size if self._strides is None else _span(shape, self._strides)
        if size and start + span * dtype.storage.itemsize > blob.size:
            raise Malformed(f"a tensor ({self}) reaches outside its storage of {blob.size:,} bytes")
        if size > span and size > limits.UNSTORED_ELEMENTS:
            raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for an expanded tensor")

    def chunks(self) -> Iterator[Array]:
        if not self.size:
            return
        shape, strides = _merged(self.shape, self._strides) if self._strides else ((self.size,), (1,))
        if strides == (1,):
            pieces = self.blob.pieces(self._start, self.nbytes, CHUNK * self.dtype.itemsize)
        else:
            pieces = rechunk(self._strided(shape, strides))
        for piece in pieces:
            chunk = piece.view(self.dtype.storage)
            yield chunk.byteswap() if self._big_endian else chunk

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        streamed = super().read_batch
        return [
            streamed([tensor])[0]
            if tensor._strides or tensor._big_endian or not (length := tensor.nbytes)
            else tensor.blob.read_bytes(tensor._start, length)
            for tensor in tensors
        ]

    def read_into(self, target: Array, corner: Sequence[int]) -> None:
        """Fill `target` with the part of its own shape that begins at these indices."""
        strides = self._strides or c_strides(self.shape)
        first = sum(index * stride for index, stride in zip(corner, strides, strict=True))
        with self.blob.reader() as read:
            _gather(target, read, self._start + first * target.itemsize, strides)
        if self._big_endian:
            target.byteswap(inplace=True)

    def _strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[Array]:
        axes = range(len(shape))
        moving = [stride for stride in strides if stride]
        in_order = moving == sorted(moving, reverse=True)
        length = min(self.size, CHUNK if in_order else BLOCK // self.dtype.itemsize)
        buffer = np.empty(length, self.dtype.storage)
        with self.blob.reader() as read:

            def gathered(box: Box) -> Array:
                block = _shaped(buffer, box)
                first = sum(along.start * stride for along, stride in zip(box, strides, strict=True))
                _gather(block, read, self._start + first * buffer.itemsize, strides)
                return block

            if in_order or self.nbytes <= MOST_PASSES * BLOCK:
                blocks = (gathered(box) for box in boxes(shape, axes, length))
            else:
                tiles = list(boxes(shape, sorted(axes, key=lambda axis: -strides[axis]), length))
                scratch = Scratch()
                for tile in tiles:
                    scratch.append(gathered(tile))
                blocks = (_from_tiles(buffer, box, tiles, scratch) for box in boxes(shape, axes, length))
            for block in blocks:
                flat = block.reshape(-1)
                for at in range(0, flat.size, CHUNK):
                    yield flat[at : at + CHUNK].copy()


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements of storage from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _merged(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The same view with as few axes as can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and size > 1 and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    sizes, steps = zip(*axes or [(1, 1)], strict=True)
    return sizes, steps


def boxes(shape: Sequence[int], axes: Sequence[int], most: int) -> Iterator[Box]:
    """Consecutive parts of at most `most` elements, with `axes` from the slowest to the fastest."""
    steps = {}
    for axis in reversed(axes):
        steps[axis] = max(1, min(shape[axis], most))
        most //= shape[axis]
    for corner in itertools.product(*(range(0, shape[axis], steps[axis]) for axis in axes)):
        starts = sorted(zip(axes, corner, strict=True))
        yield tuple(range(start, min(start + steps[axis], shape[axis])) for axis, start in starts)


def _shaped(buffer: Array, box: Box) -> Array:
    shape = [len(along) for along in box]
    return buffer[: math.prod(shape)].reshape(shape)


def _gather(target: Array, read: ReadAt, start: int, strides: tuple[int, ...]) -> None:
    """Fill `target`, halving it along its widest stride until what it spans fits in a window."""
    steps = [
        stride * target.itemsize * (size > 1) for size, stride in zip(target.shape, strides, strict=True)
    ]
    length = _span(target.shape, strides) * target.itemsize
    if length <= WINDOW:
        target[...] = np.ndarray(target.shape, target.dtype, read(start, length).data, 0, steps)
        return
    axis = max(range(target.ndim), key=steps.__getitem__)
    half = target.shape[axis] // 2
    before = (slice(None),) * axis
    _gather(target[(*before, slice(half))], read, start, strides)
    _gather(target[(*before, slice(half, None))], read, start + half * steps[axis], strides)


def _from_tiles(buffer: Array, box: Box, tiles: Sequence[Box], scratch: Scratch) -> Array:
    """`box` is consecutive in C order, so what it has in common with a tile is consecutive in that tile."""
    block, tile_start = _shaped(buffer, box), 0
    for tile in tiles:
        tile_shape = [len(along) for along in tile]
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, tile, strict=True)]
        if all(common):
            inside = zip(common, tile, c_strides(tuple(tile_shape)), strict=True)
            first = tile_start + sum((part.start - whole.start) * stride for part, whole, stride in inside)
            where = zip(common, box, strict=True)
            target = block[tuple(slice(c.start - b.start, c.stop - b.start) for c, b in where)]
            data = scratch.read(first * buffer.itemsize, target.nbytes)
            target[...] = data.view(buffer.dtype).reshape(target.shape)
        tile_start += math.prod(tile_shape)
    return block
