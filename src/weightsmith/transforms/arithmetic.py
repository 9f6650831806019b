"""Lazy arithmetic between a large tensor and small ones, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from weightsmith.checkpoints.views import Box, boxes
from weightsmith.tensors.dtypes import FLOAT32, FLOAT64, DType
from weightsmith.tensors.elements import Cursor
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.transforms.cast_kernels import numbers, rounded


def working_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype is FLOAT64 else FLOAT32


def whole(tensor: Tensor) -> Array:
    """The values of a small tensor."""
    return numbers(tensor.array().reshape(-1), tensor.dtype).reshape(tensor.shape)


def blocks(tensor: Tensor) -> Iterator[tuple[Box, Array]]:
    """The values in C order, in parts that have all the tensor's axes."""
    cursor = Cursor(tensor)
    for box in boxes(tensor.shape, range(len(tensor.shape)), CHUNK) if tensor.size else ():
        shape = [len(along) for along in box]
        yield box, numbers(cursor.take(math.prod(shape)), tensor.dtype).reshape(shape)


def spread(small: Array, box: Box, steps: Sequence[int] | None = None) -> Array:
    """What `small` holds for a block. One of its elements stands for `steps` of the large tensor's."""
    for axis, along in enumerate(box):
        if small.shape[axis] > 1:
            small = small.take(np.arange(along.start, along.stop) // (steps[axis] if steps else 1), axis)
    return small


def blockwise(tensor: Tensor, dtype: DType, prepare: Callable[[], Callable[[Box, Array], Array]]) -> Tensor:
    """`prepare` is called for each pass, and gives the function that computes a block."""

    def pieces() -> Iterator[Array]:
        compute = prepare()
        for box, block in blocks(tensor):
            with np.errstate(all="ignore"):
                result = compute(box, block)
            yield rounded(np.ravel(result), dtype)

    return StreamTensor(dtype, tensor.shape, pieces)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype is dtype else blockwise(tensor, dtype, lambda: lambda _, block: block)


def with_norms(tensor: Tensor, norms: Tensor, axis: int | None, dtype: DType) -> Tensor:
    """Each slice along `axis`, or without one the whole tensor, scaled to the L2 norm in `norms`."""
    others = tuple(each for each in range(len(tensor.shape)) if each != axis)
    shape = [1 if each in others else size for each, size in enumerate(tensor.shape)]

    def prepare() -> Callable[[Box, Array], Array]:
        squares = np.zeros(shape)
        with np.errstate(all="ignore"):
            for box, block in blocks(tensor):
                where = [
                    slice(None) if at in others else slice(on.start, on.stop) for at, on in enumerate(box)
                ]
                squares[tuple(where)] += np.square(block, dtype=np.float64).sum(others, keepdims=True)
            factors = whole(norms).reshape(shape) / np.sqrt(squares).astype(working_dtype(dtype).storage)
        return lambda box, block: block * spread(factors, box)

    return blockwise(tensor, dtype, prepare)
