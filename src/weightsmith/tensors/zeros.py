"""Finding a tensor's zeros, of which floats have two."""

from typing import NamedTuple

import numpy as np

from weightsmith.tensors.bits import bits, has_zero, negative_zero
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import Array, Tensor


class ZeroCount(NamedTuple):
    positive: int
    negative: int

    @property
    def total(self) -> int:
        return self.positive + self.negative


def count_zeros(tensor: Tensor) -> ZeroCount:
    positive = negative = 0
    sign = negative_zero(tensor.dtype)
    for chunk in tensor.chunks() if has_zero(tensor.dtype) else ():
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
    sign = negative_zero(dtype)
    return any_bit_set(bits(chunk) & (sign - 1) if sign else chunk)
