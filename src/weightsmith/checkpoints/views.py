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


class StoredTensor(Tensor):
    """A tensor whose elements are in a blob.

    `start` is in bytes. `strides` are in elements, and default to C order.
    """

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
        self.dtype = dtype
        self.shape = tuple(shape)
        self.blob = blob
        self._start = start
        self._big_endian = big_endian
        # None for a contiguous tensor.
        self._strides = None
        size = span = math.prod(shape)
        if strides is not None and strides != c_strides(self.shape):
            self._strides = strides
            span = _span(shape, strides)
        if size and start + span * dtype.storage.itemsize > blob.size:
            raise Malformed(f"a tensor ({self}) reaches outside its storage of {blob.size:,} bytes")
        if size > span and size > limits.UNSTORED_ELEMENTS:
            raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for an expanded tensor")

    def chunks(self) -> Iterator[Array]:
        if not self.size:
            return
        if self._strides:
            shape, strides = _merge_axes(self.shape, self._strides)
        else:
            shape, strides = (self.size,), (1,)
        if strides == (1,):
            pieces = self.blob.pieces(self._start, self.nbytes, CHUNK * self.dtype.itemsize)
        else:
            pieces = rechunk(self._strided(shape, strides))
        for piece in pieces:
            chunk = piece.view(self.dtype.storage)
            if self._big_endian:
                chunk = chunk.byteswap()
            yield chunk

    @classmethod
    def read_batch(cls, tensors: Sequence[Self]) -> list[bytes]:
        batch = []
        for tensor in tensors:
            length = tensor.nbytes
            if tensor._strides or tensor._big_endian or not length:
                batch += super().read_batch([tensor])
            else:
                batch.append(tensor.blob.read_bytes(tensor._start, length))
        return batch

    @property
    def is_seekable(self) -> bool:
        return not (self._strides or self._big_endian)

    def elements(self, start: int, stop: int) -> Array:
        itemsize = self.dtype.itemsize
        with self.blob.reader() as read:
            return read(self._start + start * itemsize, (stop - start) * itemsize).view(self.dtype.storage)

    def has_checksum_of(self, other: "StoredTensor") -> bool:
        """Whether both are the same view of bytes with the same checksum. If not, they may still be equal."""
        return self.blob.checksum is not None and self._fingerprint() == other._fingerprint()

    def _fingerprint(self) -> tuple[Any, ...]:
        view = (self.dtype, self.shape, self._start, self._strides, self._big_endian)
        return self.blob.checksum, self.blob.size, view

    def read_into(self, target: Array, corner: Sequence[int]) -> None:
        """Fill `target` with the part of its own shape that begins at these indices."""
        strides = self._strides or c_strides(self.shape)
        first = sum(index * stride for index, stride in zip(corner, strides, strict=True))
        with self.blob.reader() as read:
            _gather(target, read, self._start + first * target.itemsize, strides)
        if self._big_endian:
            target.byteswap(inplace=True)

    def _strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[Array]:
        """The elements of a view that is not contiguous, gathered a block at a time into one buffer."""
        axes = range(len(shape))
        nonzero_strides = [stride for stride in strides if stride]
        is_transposed = nonzero_strides != sorted(nonzero_strides, reverse=True)
        block_size = BLOCK // self.dtype.itemsize if is_transposed else CHUNK
        buffer = np.empty(min(self.size, block_size), self.dtype.storage)
        with self.blob.reader() as read:

            def gather_box(box: Box) -> Array:
                block = _shaped(buffer, box)
                first = sum(along.start * stride for along, stride in zip(box, strides, strict=True))
                _gather(block, read, self._start + first * buffer.itemsize, strides)
                return block

            if is_transposed and self.nbytes > MOST_PASSES * BLOCK:
                # Read the storage once, in its own order, and assemble the blocks from that copy.
                storage_order = sorted(axes, key=lambda axis: -strides[axis])
                tiles = list(boxes(shape, storage_order, buffer.size))
                scratch = Scratch()
                for tile in tiles:
                    scratch.append(gather_box(tile))
                blocks = (_from_tiles(buffer, box, tiles, scratch) for box in boxes(shape, axes, buffer.size))
            else:
                blocks = (gather_box(box) for box in boxes(shape, axes, buffer.size))
            for block in blocks:
                flat = block.reshape(-1)
                for at in range(0, flat.size, CHUNK):
                    yield flat[at : at + CHUNK].copy()


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Validate the sizes or strides that a file gives, and return them as a tuple."""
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
    """The strides, in elements, of a contiguous tensor in C order."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def boxes(shape: Sequence[int], axes: Sequence[int], most: int) -> Iterator[Box]:
    """Cut a shape into consecutive boxes of at most `most` elements. `axes` go from slowest to fastest."""
    steps = {}
    for axis in reversed(axes):
        steps[axis] = max(1, min(shape[axis], most))
        most //= shape[axis]
    for corner in itertools.product(*(range(0, shape[axis], steps[axis]) for axis in axes)):
        starts = sorted(zip(axes, corner, strict=True))
        yield tuple(range(start, min(start + steps[axis], shape[axis])) for axis, start in starts)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements of storage from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _merge_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of the same view with as few axes as possible."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if size <= 1:
            continue
        if steps and steps[-1] == size * stride:
            sizes[-1] *= size
            steps[-1] = stride
        else:
            sizes.append(size)
            steps.append(stride)
    if not sizes:
        return (1,), (1,)
    return tuple(sizes), tuple(steps)


def _shaped(buffer: Array, box: Box) -> Array:
    """The start of a flat buffer, in the shape of a box."""
    shape = [len(along) for along in box]
    return buffer[: math.prod(shape)].reshape(shape)


def _gather(target: Array, read: ReadAt, start: int, strides: tuple[int, ...]) -> None:
    """Fill `target` from the bytes at `start`. It is split along its widest stride until it fits a window."""
    # The stride of an axis of one element means nothing, and may be too large for NumPy.
    steps = [
        stride * target.itemsize * (size > 1) for size, stride in zip(target.shape, strides, strict=True)
    ]
    length = _span(target.shape, strides) * target.itemsize
    if length <= WINDOW:
        target[...] = np.ndarray(target.shape, target.dtype, read(start, length).data, 0, steps)
        return
    axis = max(range(target.ndim), key=steps.__getitem__)
    middle = target.shape[axis] // 2
    before = (slice(None),) * axis
    _gather(target[(*before, slice(middle))], read, start, strides)
    _gather(target[(*before, slice(middle, None))], read, start + middle * steps[axis], strides)


def _from_tiles(buffer: Array, box: Box, tiles: Sequence[Box], scratch: Scratch) -> Array:
    """Assemble a box from the tiles that follow each other in `scratch`.

    The box is consecutive in C order, so its overlap with a tile is consecutive in that tile.
    """
    block = _shaped(buffer, box)
    tile_start = 0
    for tile in tiles:
        tile_shape = tuple(len(along) for along in tile)
        overlap = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, tile, strict=True)]
        if all(overlap):
            in_tile = zip(_relative_to(tile, overlap), c_strides(tile_shape), strict=True)
            first = tile_start + sum(part.start * stride for part, stride in in_tile)
            target = block[_relative_to(box, overlap)]
            data = scratch.read(first * buffer.itemsize, target.nbytes)
            target[...] = data.view(buffer.dtype).reshape(target.shape)
        tile_start += math.prod(tile_shape)
    return block


def _relative_to(outer: Box, inner: Sequence[range]) -> tuple[slice, ...]:
    """The slices that select `inner` from an array that holds `outer`."""
    return tuple(
        slice(part.start - whole.start, part.stop - whole.start)
        for part, whole in zip(inner, outer, strict=True)
    )
