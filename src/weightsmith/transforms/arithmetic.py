"""Lazy arithmetic between a large tensor and small ones, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from weightsmith.checkpoints.views import Box, boxes
from weightsmith.tensors.dtypes import FLOAT32, FLOAT64, DType
from weightsmith.tensors.elements import Cursor
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.transforms.cast_kernels import round_to, to_working

# Computes a block of the result from the block's position and its values.
BlockFunction = Callable[[Box, Array], Array]


def working_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on tensors of `dtype` is done."""
    if dtype is FLOAT64:
        return FLOAT64
    return FLOAT32


def read_values(tensor: Tensor) -> Array:
    """All the values of a tensor that is small enough for memory, in its shape."""
    return to_working(tensor.array().reshape(-1), tensor.dtype).reshape(tensor.shape)


def blocks(tensor: Tensor) -> Iterator[tuple[Box, Array]]:
    """The tensor in C order, as the position and the values of blocks that each have all its axes."""
    if not tensor.size:
        return
    cursor = Cursor(tensor)
    for box in boxes(tensor.shape, range(len(tensor.shape)), CHUNK):
        shape = [len(span) for span in box]
        yield box, to_working(cursor.take(math.prod(shape)), tensor.dtype).reshape(shape)


def for_block(small: Array, box: Box, steps: Sequence[int] | None = None) -> Array:
    """The part of `small` that broadcasts against one block of the large tensor.

    Along each axis, one element of `small` serves `steps[axis]` elements of the large tensor, or else one.
    """
    for axis, span in enumerate(box):
        if small.shape[axis] > 1:
            step = steps[axis] if steps else 1
            small = small.take(np.arange(span.start, span.stop) // step, axis)
    return small


def blockwise(tensor: Tensor, dtype: DType, prepare: Callable[[], BlockFunction]) -> Tensor:
    """A lazy tensor of `dtype`, computed from the blocks of `tensor`.

    `prepare` is called each time the result is streamed, and returns the function that computes a block.
    """

    def pieces() -> Iterator[Array]:
        compute = prepare()
        for box, block in blocks(tensor):
            with np.errstate(all="ignore"):
                result = compute(box, block)
            yield round_to(np.ravel(result), dtype)

    return StreamTensor(dtype, tensor.shape, pieces)


def with_dtype(tensor: Tensor, dtype: DType) -> Tensor:
    """The tensor rounded to `dtype`. Unlike `cast`, this doesn't measure the loss or check for overflow."""
    if tensor.dtype is dtype:
        return tensor

    def prepare() -> BlockFunction:
        return lambda _, block: block

    return blockwise(tensor, dtype, prepare)


def with_norms(tensor: Tensor, norms: Tensor, axis: int | None, dtype: DType) -> Tensor:
    """Each slice along `axis`, or without one the whole tensor, scaled to the L2 norm in `norms`."""
    rank = len(tensor.shape)
    summed_axes = tuple(other for other in range(rank) if other != axis)
    norms_shape = [1] * rank
    if axis is not None:
        norms_shape[axis] = tensor.shape[axis]

    def prepare() -> BlockFunction:
        squares = np.zeros(norms_shape)
        with np.errstate(all="ignore"):
            for box, block in blocks(tensor):
                index = [slice(None)] * rank
                if axis is not None:
                    index[axis] = slice(box[axis].start, box[axis].stop)
                squares[tuple(index)] += np.square(block, dtype=np.float64).sum(summed_axes, keepdims=True)
            current_norms = np.sqrt(squares).astype(working_dtype(dtype).storage)
            factors = read_values(norms).reshape(norms_shape) / current_norms
        return lambda box, block: block * for_block(factors, box)

    return blockwise(tensor, dtype, prepare)
