"""Pickled NumPy arrays and scalars, decoded from their bytes. NumPy's own unpickling is never run."""

import math
import re
from typing import Any

import numpy as np

from weightsmith.checkpoints.inert import Inert
from weightsmith.checkpoints.views import checked_shape
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import Array, ArrayTensor

ARRAY_MAKERS = frozenset({"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"})
SCALAR_MAKERS = frozenset({"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"})

_SIMPLE_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[US][1-9]\d{0,5}")


class PickledArray(ArrayTensor):
    """A NumPy array. Beside torch tensors, it is seldom a weight."""

    __slots__ = ()


def array_from_state(state: Any) -> PickledArray | None:
    """None for arrays of text or objects, which stay inert."""
    if not isinstance(state, tuple) or len(state) != 5:
        return None
    _, shape, dtype, fortran, data = state
    array = decode(data, dtype, shape, "F" if fortran else "C")
    return PickledArray(array) if array is not None and array.dtype.name in DTYPES else None


def array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    """How protocol 5 makes an array."""
    array = decode(data, dtype, shape, "F" if order == "F" else "C")
    if array is None or array.dtype.name not in DTYPES:
        made = Inert("numpy._core.multiarray._reconstruct")
        made.state = (1, shape, dtype, order == "F", data)
        return made
    return PickledArray(array if axes is None else array.transpose(checked_shape(axes)))


def decode(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Array | None:
    """A view of an array's bytes, if it holds numbers or text."""
    if not isinstance(dtype, Inert) or not dtype.arguments or not isinstance(data, str | bytes):
        return None
    code = dtype.arguments[0]
    if not isinstance(code, str) or not _SIMPLE_DTYPE.fullmatch(code):
        return None
    big_endian = isinstance(dtype.state, tuple) and dtype.state[1:2] == (">",)
    element = np.dtype((">" if big_endian else "<") + code)
    # Python 2's bytes became text if they happened to be UTF-8.
    raw = data.encode() if isinstance(data, str) else data
    shape = checked_shape(shape)
    if len(raw) != math.prod(shape) * element.itemsize:
        return None
    return np.frombuffer(raw, element).reshape(shape, order=order)
