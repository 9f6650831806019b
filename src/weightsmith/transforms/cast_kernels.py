"""Casting one chunk from one floating type to another, with exactly the bits that torch gives.

As in torch 2.13, every cast goes through float32, so float64 is rounded twice.
The sums that measure a cast's error are here too.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numkong
import numpy as np

from weightsmith.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array

# The largest finite value of each type that weights can be cast to.
LARGEST = {"float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127, "float32": (2 - 2**-23) * 2.0**127}


def widen(chunk: Array, dtype: DType) -> Array:
    """The values as float32: exact, except from float64. The bits of a NaN may depend on the CPU."""
    if dtype is FLOAT32:
        return chunk
    if dtype is FLOAT16 and _numkong_is_exact():
        return _numkong_cast(chunk, FLOAT32)
    if dtype.is_native:
        with np.errstate(all="ignore"):
            return chunk.astype(np.float32)
    return values(chunk, dtype)


def narrow(float32s: Array, target: DType) -> Array:
    """float32 rounded to the nearest value of `target`, ties to even. NaNs are left to `nan_bits`."""
    if target is FLOAT32:
        return float32s
    if _numkong_is_exact():
        return _numkong_cast(float32s, target)
    return _numpy_narrow(float32s, target)


def to_working(chunk: Array, dtype: DType) -> Array:
    """The chunk's exact values, in a type that NumPy computes with quickly."""
    if dtype.is_floating and dtype is not FLOAT64:
        return widen(chunk, dtype)
    return chunk


def round_to(result: Array, dtype: DType) -> Array:
    """A result computed from `to_working` values, as a chunk of `dtype`, which can't be a float8 type."""
    with np.errstate(all="ignore"):
        if dtype not in (FLOAT16, BFLOAT16):
            return result.astype(dtype.storage, copy=False)
        float32s = result.astype(np.float32, copy=False)
    rounded = narrow(float32s, dtype)
    nans = np.isnan(float32s)
    if nans.any():
        rounded.view(np.uint16)[nans] = nan_bits(float32s[nans], FLOAT32, dtype)
    return rounded


def nan_bits(nans: Array, source: DType, target: DType) -> Array:
    """The bits of these NaNs after a cast. torch's result varies with the CPU; this is the one on x86-64."""
    if target is BFLOAT16:
        nan = 0xFFFF if source.itemsize >= 4 else 0x7FC0
        return np.full(nans.size, nan, np.uint16)
    # Each step keeps the sign and the leading bits of the fraction, and makes the NaN a quiet one.
    bits: Array
    if source is FLOAT64:
        wide = nans.view(np.uint64)
        bits = ((wide >> 32 & 0x8000_0000) | (wide >> 29 & 0x7F_FFFF) | 0x7FC0_0000).astype(np.uint32)
    elif source is FLOAT16:
        wide = nans.view(np.uint16).astype(np.uint32)
        bits = (wide << 16 & 0x8000_0000) | (wide << 13 & 0x7F_FFFF) | 0x7FC0_0000
    else:
        bits = values(nans, source).view(np.uint32)
    if target is FLOAT16:
        bits = (bits >> 16 & 0x8000) | (bits >> 13 & 0x3FF) | 0x7E00
    return np.asarray(bits, f"u{target.itemsize}")


def sum_of_squares(float32s: Array) -> float:
    """The sum of the squares, in float64, so that it is finite if and only if all the values are."""
    return _as_rows(numkong.dot, float32s, float32s)


def squared_distance(first: Array, second: Array) -> float:
    """The sum of the squared differences of two float32 vectors."""
    return _as_rows(numkong.sqeuclidean, first, second)


def _as_rows(metric: Callable[..., Any], first: Array, second: Array) -> float:
    """Call `metric` on the vectors as matrices of one row, because only then numkong releases the GIL."""
    return float(metric(first[None], second[None])[0])


def _numkong_cast(chunk: Array, target: DType) -> Array:
    return np.frombuffer(numkong.astype(chunk, target.name), target.storage)  # type: ignore[arg-type]


def _numpy_narrow(float32s: Array, target: DType) -> Array:
    if target is FLOAT16:
        with np.errstate(all="ignore"):
            return float32s.astype(np.float16)
    # bfloat16 is the upper 16 bits of a float32. Adding this first rounds to the nearest, ties to even.
    bits = float32s.view(np.uint32)
    return np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) >> 16, np.uint16)


@cache
def _numkong_is_exact() -> bool:
    """Whether numkong gives NumPy's bits on this CPU, for values at and beside rounding ties.

    numkong picks its kernels by CPU, and some CPUs' instructions flush subnormals or round otherwise.
    There the slower NumPy does the work, so that the bytes stay the same.
    """
    # The upper nine bits: every sign and exponent.
    exponents = np.arange(512, dtype=np.uint32) << 23
    ties = [1 << bit for bit in range(12, 23)] + [3 << bit for bit in range(12, 22)] + [0x7F_F000, 0x7F_8000]
    fractions = np.array([0, 0x7F_FFFF, *(tie + step for tie in ties for step in (-1, 0, 1))], np.uint32)
    float32s = (exponents[:, None] | fractions).view(np.float32).ravel()
    float32s = float32s[~np.isnan(float32s)]
    float16s = _numpy_narrow(float32s, FLOAT16)
    return (
        _numkong_cast(float32s, FLOAT16).tobytes() == float16s.tobytes()
        and _numkong_cast(float32s, BFLOAT16).tobytes() == _numpy_narrow(float32s, BFLOAT16).tobytes()
        and _numkong_cast(float16s, FLOAT32).tobytes() == float16s.astype(np.float32).tobytes()
    )
