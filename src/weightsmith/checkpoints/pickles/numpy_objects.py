"""Pickled NumPy arrays and scalars, decoded from their bytes. NumPy's own unpickling is never run."""

import math
import re
from typing import Any

import numpy as np

from weightsmith.checkpoints.tree import Inert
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
    """The array that a pickled state describes. None for arrays of text or objects, which stay inert."""
    if not isinstance(state, tuple) or len(state) != 5:
        return None
    _version, shape, dtype, fortran, data = state
    array = decode(data, dtype, shape, bool(fortran))
    if array is None or array.dtype.name not in DTYPES:
        return None
    return PickledArray(array)


def array_from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    """Stands in for NumPy's `_frombuffer`, with which pickle protocol 5 makes an array."""
    fortran = order == "F"
    array = decode(data, dtype, shape, fortran)
    if array is None or array.dtype.name not in DTYPES:
        # It stays inert, in the form that the earlier protocols give.
        inert = Inert("numpy._core.multiarray._reconstruct")
        inert.state = (1, shape, dtype, fortran, data)
        return inert
    if axes is not None:
        array = array.transpose(checked_shape(axes))
    return PickledArray(array)


def decode(data: Any, dtype: Any, shape: Any, fortran: bool) -> Array | None:
    """An array that views the pickled bytes, or None unless they hold numbers or text of this shape."""
    if not isinstance(dtype, Inert) or not dtype.arguments or not isinstance(data, str | bytes):
        return None
    code = dtype.arguments[0]
    if not isinstance(code, str) or not _SIMPLE_DTYPE.fullmatch(code):
        return None
    byte_order = "<"
    if isinstance(dtype.state, tuple) and dtype.state[1:2] == (">",):
        byte_order = ">"
    element = np.dtype(byte_order + code)
    if isinstance(data, str):
        # The unpickler took Python 2's bytes for text, because they happened to be UTF-8.
        data = data.encode()
    shape = checked_shape(shape)
    if len(data) != math.prod(shape) * element.itemsize:
        return None
    flat = np.frombuffer(data, element)
    if fortran:
        return flat.reshape(shape, order="F")
    return flat.reshape(shape)
