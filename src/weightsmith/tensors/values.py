"""Chunks as numbers, for the dtypes whose chunks hold only bits."""

from functools import cache

import numpy as np

from weightsmith.tensors.dtypes import BFLOAT16, DType
from weightsmith.tensors.tensor import Array


def values(chunk: Array, dtype: DType) -> Array:
    """The chunk itself where NumPy has its dtype, and otherwise its exact values as float32."""
    if dtype.is_native:
        return chunk
    if dtype is BFLOAT16:
        widened: Array = chunk.astype(np.uint32) << np.uint32(16)
        return widened.view(np.float32)
    looked_up: Array = _float8_table(dtype.name)[chunk]
    return looked_up


@cache
def _float8_table(name: str) -> Array:
    import ml_dtypes

    every_value: Array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    return every_value.astype(np.float32)
