"""Rounding a Linear layer's weight to fp8, int8 or int4, with the bits that compressed-tensors gives.

That library computes in the weight's own dtype. So each result here is rounded to that dtype too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES, FLOAT32, INT64, DType
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import CHUNK, Array, ArrayTensor, StreamTensor, Tensor, rechunk
from weightsmith.transforms.cast_kernels import narrow, widen

_FP8 = DTYPES["float8_e4m3fn"]
_INT32 = DTYPES["int32"]
# The dtypes that can be quantized. Each has its machine epsilon, which is the scale of a group of zeros.
EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class Scheme:
    """How weights are rounded. Every scheme is symmetric, so it has no zero points."""

    type: Literal["float", "int"]
    bits: int
    # How many neighbours in a row share a scale. None stands for the whole row.
    group_size: int | None
    # What the largest magnitude in a group is scaled to.
    largest: float


# compressed-tensors calls these FP8_DYNAMIC, W8A16 and W4A16.
SCHEMES = {
    "fp8": Scheme("float", 8, None, 448),
    "int8": Scheme("int", 8, 128, 127.5),
    "int4": Scheme("int", 4, 128, 7.5),
}


def quantize(name: str, weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """The lazy tensors that stand for a matrix, by name: its rounded values, and then its scales.

    If they are streamed in that order, the matrix is read once.
    """
    quantizer = _Quantizer(name, weight, scheme)
    rows, width = weight.shape
    scales = StreamTensor(weight.dtype, (rows, width // quantizer.group_size), quantizer.scales)
    if scheme.type == "float":
        return {name: StreamTensor(_FP8, weight.shape, quantizer.codes), f"{name}_scale": scales}
    return {
        f"{name}_packed": StreamTensor(_INT32, (rows, width * scheme.bits // 32), quantizer.codes),
        f"{name}_scale": scales,
        f"{name}_shape": ArrayTensor(np.array(weight.shape), INT64),
    }


class _Quantizer:
    """Streams one matrix in blocks that have a row for each group."""

    def __init__(self, name: str, weight: Tensor, scheme: Scheme) -> None:
        self._name = name
        self._weight = weight
        self._scheme = scheme
        self.group_size = scheme.group_size or weight.shape[1]
        # `codes` leaves the scales here until `scales` takes them, unless that has run already.
        self._left_scales: list[Array] | None = None
        self._gave_scales = False

    def codes(self) -> Iterator[Array]:
        """The rounded values, as they are stored."""
        scales = []
        for groups in self._blocks():
            scales.append(self._scales_of(groups))
            yield self._codes_of(groups, scales[-1])
        if not self._gave_scales:
            self._left_scales = scales

    def scales(self) -> Iterator[Array]:
        """The scale of each group, in the weight's dtype."""
        self._gave_scales = True
        left, self._left_scales = self._left_scales, None
        yield from left or map(self._scales_of, self._blocks())

    def _blocks(self) -> Iterator[Array]:
        length = max(CHUNK // self.group_size, 1) * self.group_size
        for block in rechunk(self._weight.chunks(), length):
            yield block.reshape(-1, self.group_size)

    def _scales_of(self, groups: Array) -> Array:
        dtype = self._weight.dtype
        # Without their signs, floats are in the order of their bits, and NaNs come last.
        bits = groups.view(f"u{dtype.itemsize}")
        magnitudes = bits & (np.iinfo(bits.dtype).max >> 1)
        largest = widen(magnitudes.max(axis=1).view(dtype.storage), dtype)
        if not np.isfinite(largest).all():
            raise WeightsmithError(
                f"'{self._name}' holds NaN or infinity, so it can't be quantized. "
                "Use another checkpoint, or name the tensor in keep_dtype."
            )
        scales = _rounded(largest / np.float32(self._scheme.largest), dtype)
        return narrow(np.where(scales == 0, np.float32(EPSILONS[dtype.name]), scales), dtype)

    def _codes_of(self, groups: Array, scales: Array) -> Array:
        dtype = self._weight.dtype
        quotients = widen(groups.ravel(), dtype).reshape(groups.shape) / widen(scales, dtype)[:, None]
        scaled = narrow(quotients.ravel(), dtype)
        if self._scheme.type == "float":
            return _to_fp8(scaled, dtype)
        return _to_packed_integers(widen(scaled, dtype), self._scheme.bits)


def _rounded(float32s: Array, dtype: DType) -> Array:
    return widen(narrow(float32s, dtype), dtype)


def _to_packed_integers(float32s: Array, bits: int) -> Array:
    """Integers from 0 up, several to an int32, with the first in its lowest bits."""
    offset = 1 << (bits - 1)
    integers = np.clip(float32s, -offset, offset - 1)
    codes = np.rint(integers, out=integers).astype(np.int8).view(np.uint8)
    codes += offset
    if bits == 4:
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 4).astype(np.uint8)
    packed: Array = codes.view(_INT32.storage)
    return packed


def _to_fp8(chunk: Array, dtype: DType) -> Array:
    if dtype is FLOAT32:
        # The upper half of a float32 is a bfloat16. With its last bit set where the lower half has any,
        # it is on the same side of every tie between two fp8 values.
        bits = chunk.view(np.uint32)
        chunk = (bits >> 16 | (bits & 0xFFFF != 0)).astype(np.uint16)
        dtype = DTYPES["bfloat16"]
    codes: Array = _fp8_table(dtype.name).take(chunk.view(np.uint16), mode="wrap")
    return codes


@cache
def _fp8_table(dtype_name: str) -> Array:
    """The nearest fp8 to each value of a 16-bit type, by its bits. Ties go to even, and overflow to ±448."""
    dtype = DTYPES[dtype_name]
    magnitudes = widen(np.arange(1 << 15, dtype=np.uint16).view(dtype.storage), dtype)
    # The last code is NaN.
    finite = values(np.arange(127, dtype=np.uint8), _FP8)
    ties = (finite[:-1] + finite[1:]) / 2
    below = np.searchsorted(ties, magnitudes, "left")
    above = np.searchsorted(ties, magnitudes, "right")
    positive = np.where(below % 2 == 0, below, above).astype(np.uint8)
    negative = positive | 0x80
    # The library adds a zero point of 0, which turns -0.0 into 0.0.
    negative[0] = 0
    return np.concatenate([positive, negative])
