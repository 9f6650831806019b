"""Elements as bit patterns: the way to find and make zeros that is exact and fast for every dtype."""

import numpy as np

from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import Array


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
