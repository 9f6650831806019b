"""Converts a state dict to m2m's names and matrices, and back."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.tensors.dtypes import INT64
from weightsmith.tensors.elements import Cursor, keep_where, kept_positions, kept_values, not_zero, scatter
from weightsmith.tensors.tensor import Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching

_WEIGHT = "Conv2d.weight"


def convolutions(
    weights: Weights, except_: Collection[str], masked: Collection[str] | None = None
) -> list[str]:
    """The names of the weights that become matrices. If `masked` is given, only names in it do."""
    names = [name for name in weights if f".{name}".endswith(f".{_WEIGHT}")]
    if not names:
        kernels = listing((name for name, tensor in weights.items() if len(tensor.shape) == 4), 3)
        problem = f"m2m converts the convolutions named like module_list.0.{_WEIGHT}, and there is none"
        if kernels:
            problem += f": these are named {kernels}"
        raise WeightsmithError(f"{problem}. For other models, use format sparse.")
    names = [name for name in names if masked is None or name in masked]
    if not names:
        raise WeightsmithError(
            "only_masked leaves no convolution to convert: none has a mask. Set source.mask."
        )
    excepted = matching(weights, except_, "except")
    names = [name for name in names if excepted.isdisjoint((name, bias_names(name)[0]))]
    if not names:
        raise WeightsmithError("except leaves no convolution to convert")
    for name in names:
        bias_name, _ = bias_names(name)
        _refuse_unless_2d(name, weights[name], weights.get(bias_name))
    return names


def matrix_names(weight: str) -> tuple[str, str]:
    """The keys of a convolution's values and indices."""
    module = weight.removesuffix(_WEIGHT)
    return f"{module}M2MSparseConv.W.values", f"{module}M2MSparseConv.W.indices"


def bias_names(weight: str) -> tuple[str, str]:
    """A convolution's bias in the state dict, and in the file."""
    module = weight.removesuffix(_WEIGHT)
    return f"{module}Conv2d.bias", f"{module}M2MSparseConv.B"


def to_m2m(weights: Weights, counts: Mapping[str, int]) -> Weights:
    """The file's tensors. `counts` has the number of non-zeros in each weight to convert."""
    tensors = dict(weights)
    for name, count in counts.items():
        weight = tensors.pop(name)
        values, indices = matrix_names(name)
        bias, new_bias = bias_names(name)
        for key in (values, indices, new_bias):
            if key in weights:
                raise WeightsmithError(f"'{name}' can't be converted: there is a '{key}' already. Drop that.")
        is_kept = partial(not_zero, dtype=weight.dtype)
        tensors[values] = StreamTensor(weight.dtype, [count], partial(kept_values, weight, is_kept))
        tensors[indices] = StreamTensor(INT64, [2, count], partial(_indices, weight))
        if bias in tensors:
            tensors[new_bias] = _reshaped(tensors.pop(bias), (1, weight.shape[0], 1, 1))
    return Weights(dict(sorted(tensors.items())))


def from_m2m(stored: Weights, shapes: Mapping[str, Sequence[int]]) -> Weights:
    """The state dict that a written file stands for."""
    tensors = dict(stored)
    for name, shape in shapes.items():
        bias, new_bias = bias_names(name)
        missing = [key for key in matrix_names(name) if key not in stored]
        if missing:
            raise CheckError(f"read back, it lacks {listing(missing)}")
        unconverted = [key for key in (name, bias) if key in stored]
        if unconverted:
            raise CheckError(f"read back, it still has {listing(unconverted)}")
        values, indices = (tensors.pop(key) for key in matrix_names(name))
        if len(values.shape) != 1 or (indices.dtype, indices.shape) != (INT64, (2, values.size)):
            raise CheckError(f"read back, '{name}' has values of {values!r} and indices of {indices!r}")
        tensors[name] = StreamTensor(values.dtype, shape, partial(_dense, stored, name, shape))
        if new_bias in tensors:
            if tensors[new_bias].shape != (1, shape[0], 1, 1):
                raise CheckError(
                    f"read back, '{new_bias}' is {tensors[new_bias]!r}, not [1, {shape[0]}, 1, 1]"
                )
            tensors[bias] = _reshaped(tensors.pop(new_bias), shape[:1])
    return Weights(tensors)


def matrix_entries(stored: Weights, name: str, shape: Sequence[int]) -> Iterator[tuple[Array, Array, Array]]:
    """A stored matrix as chunks of row indices, column indices and values.

    Raises CheckError for an index that is outside the matrix, or not in row-major order.
    """
    values, indices = (stored[key] for key in matrix_names(name))
    width = math.prod(shape[1:])
    last_position = -1
    # `indices` holds all the row indices, and then all the column indices.
    row_cursor = Cursor(indices)
    column_cursor = Cursor(indices)
    column_cursor.skip(values.size)
    for chunk in values.chunks():
        rows = row_cursor.take(chunk.size)
        columns = column_cursor.take(chunk.size)
        if min(rows.min(), columns.min()) < 0 or rows.max() >= shape[0] or columns.max() >= width:
            raise CheckError(f"read back, '{name}' has an index outside its {shape[0]} × {width} matrix")
        positions = rows * width + columns
        if (np.diff(positions, prepend=last_position) <= 0).any():
            raise CheckError(f"read back, the indices of '{name}' are not in row-major order")
        last_position = positions[-1]
        yield rows, columns, chunk


def without_negative_zeros(weight: Tensor) -> Tensor:
    """The weight with -0.0 as 0.0. A matrix has no entry for a zero of either sign."""
    return StreamTensor(
        weight.dtype,
        weight.shape,
        lambda: (keep_where(chunk, not_zero(chunk, weight.dtype)) for chunk in weight.chunks()),
    )


def _refuse_unless_2d(name: str, weight: Tensor, bias: Tensor | None) -> None:
    is_kernel = len(weight.shape) == 4 and weight.size and weight.dtype.is_floating
    if is_kernel and (bias is None or bias.shape == weight.shape[:1]):
        return
    description = repr(weight)
    if bias is not None:
        description += f" with a bias of {bias!r}"
    raise WeightsmithError(f"'{name}' is {description}, which is not a 2-D convolution. Name it in except.")


def _indices(weight: Tensor) -> Iterator[Array]:
    """The row index of each non-zero, and then the column index of each."""
    width = math.prod(weight.shape[1:])
    for coordinate in (np.floor_divide, np.remainder):
        for positions in kept_positions(weight, partial(not_zero, dtype=weight.dtype)):
            yield coordinate(positions, width).astype(INT64.storage, copy=False)


def _dense(stored: Weights, name: str, shape: Sequence[int]) -> Iterator[Array]:
    width = math.prod(shape[1:])
    entries = (
        (rows * width + columns, chunk) for rows, columns, chunk in matrix_entries(stored, name, shape)
    )
    return scatter(stored[matrix_names(name)[0]].dtype, math.prod(shape), entries)


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return StreamTensor(tensor.dtype, shape, tensor.chunks)
