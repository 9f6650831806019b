"""torch's sparse layouts, as the dense tensors that they stand for.

Reading one holds its stored indices and values in memory, but never the dense tensor.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import PastLimit, refusal
from weightsmith.checkpoints.tree import Global, Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor

_COMPRESSED = ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")


def densified(layout: Any, parts: Any) -> Tensor | Unreadable:
    """Stands in for torch's `_rebuild_sparse_tensor`. `parts` are the indices, the values and the shape."""
    if isinstance(layout, Global):
        layout = layout.name
    if layout == "torch.sparse_coo":
        index_count = 1
    elif layout in _COMPRESSED:
        index_count = 2
    else:
        return Unreadable("has a sparse layout that is not supported. Save it after to_dense().")
    indices = parts[:index_count]
    values = parts[index_count]
    shape = checked_shape(parts[index_count + 1])
    for part in (*indices, values):
        if isinstance(part, Unreadable):
            return part
        # An expanded part could ask for any amount of memory.
        if not isinstance(part, StoredTensor) or part.nbytes > max(part.blob.size, CHUNK):
            raise ValueError
    if any(part.dtype.name not in ("int32", "int64") for part in indices):
        raise ValueError
    if math.prod(shape) > limits.UNSTORED_ELEMENTS:
        raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for a sparse tensor")
    return _SparseTensor(layout, shape, indices, values)


class _SparseTensor(Tensor):
    __slots__ = ("_indices", "_layout", "_values")

    def __init__(
        self, layout: str, shape: tuple[int, ...], indices: tuple[Tensor, ...], values: StoredTensor
    ) -> None:
        super().__init__(values.dtype, shape)
        self._layout = layout
        self._indices = indices
        self._values = values

    def chunks(self) -> Iterator[Array]:
        positions, values = self._entries()
        for start in range(0, self.size, CHUNK):
            chunk = np.zeros(min(CHUNK, self.size - start), self.dtype.storage)
            first, last = np.searchsorted(positions, (start, start + CHUNK))
            chunk[positions[first:last] - start] = values[first:last]
            yield chunk

    def _entries(self) -> tuple[Array, Array]:
        """Ascending positions in the dense tensor, and the values there."""
        if not self._values.size:
            return np.empty(0, np.int64), np.empty(0, self.dtype.storage)
        try:
            indices = [part.array().astype(np.int64, copy=False) for part in self._indices]
            if self._layout in _COMPRESSED:
                positions = _compressed_positions(self._layout, self.shape, self._values.shape, *indices)
            else:
                positions = _coo_positions(self.shape, self._values.shape, *indices)
        except (ValueError, IndexError, ZeroDivisionError):
            flaw = f"the indices of a sparse tensor ({self}) don't fit it"
            raise refusal(self._values.blob.file.path, flaw) from None
        values = self._values.array().reshape(-1)
        if (positions[1:] > positions[:-1]).all():
            return positions, values
        return _coalesced(positions, values, self.dtype)


def _coo_positions(shape: tuple[int, ...], values_shape: tuple[int, ...], *indices: Array) -> Array:
    """The flat position of each value of a COO tensor. Its shape is the sparse axes, then the dense ones."""
    [coordinates] = indices
    rank, count = coordinates.shape
    if values_shape != (count, *shape[rank:]):
        raise ValueError
    if rank == 0:
        return _with_dense_axes(np.zeros(count, np.int64), shape)
    positions = np.ravel_multi_index(tuple(coordinates), shape[:rank])
    return _with_dense_axes(np.asarray(positions), shape[rank:])


def _compressed_positions(
    layout: str, shape: tuple[int, ...], values_shape: tuple[int, ...], *indices: Array
) -> Array:
    """The flat position of each value of a CSR, CSC, BSR or BSC tensor.

    Its shape is batch axes, rows, columns and dense axes. A line is a row or a column of blocks, whichever
    is compressed. The indices say where each line's blocks end, and where each block is within its line.
    """
    line_ends, within_line = indices
    batch = within_line.shape[:-1]
    count = within_line.shape[-1]
    rows, columns, *dense = shape[len(batch) :]
    block: tuple[int, ...] = ()
    if layout.endswith(("bsr", "bsc")):
        block = values_shape[within_line.ndim :][:2]
    height, width = block or (1, 1)
    by_rows = layout.endswith(("csr", "bsr"))
    lines = rows // height if by_rows else columns // width

    if values_shape != (*batch, count, *block, *dense) or line_ends.shape != (*batch, lines + 1):
        raise ValueError
    lengths = np.diff(line_ends).reshape(-1, lines)
    if shape[: len(batch)] != batch or ((lengths < 0) | (lengths > count)).any():
        raise ValueError
    if (lengths.sum(axis=1) != count).any():
        raise ValueError
    if within_line.min() < 0 or within_line.max() >= max(rows, columns):
        raise ValueError

    matrix, line = np.divmod(np.repeat(np.arange(lengths.size), lengths.reshape(-1)), lines)
    if by_rows:
        row, column = line, within_line.reshape(-1)
    else:
        row, column = within_line.reshape(-1), line
    coordinates = (
        matrix[:, None, None],
        row[:, None, None] * height + np.arange(height)[:, None],
        column[:, None, None] * width + np.arange(width),
    )
    positions = np.ravel_multi_index(coordinates, (math.prod(batch), rows, columns))
    return _with_dense_axes(np.asarray(positions).reshape(-1), tuple(dense))


def _with_dense_axes(positions: Array, dense: tuple[int, ...]) -> Array:
    """Expand each position along the sparse axes to the positions of all its elements."""
    size = math.prod(dense)
    if size == 1:
        return positions
    expanded: Array = positions[:, None] * size + np.arange(size)
    return expanded.reshape(-1)


def _coalesced(positions: Array, values: Array, dtype: DType) -> tuple[Array, Array]:
    """Sort by position. Values at one position add up, in the order in which they are stored."""
    distinct, slots = np.unique(positions, return_inverse=True)
    summed = np.zeros(distinct.size, dtype.storage)
    if distinct.size == positions.size:
        summed[slots] = values
        return distinct, summed
    numbers = dtype.storage
    if not dtype.is_native:
        import ml_dtypes

        numbers = getattr(ml_dtypes, dtype.name)
    with np.errstate(all="ignore"):
        np.add.at(summed.view(numbers), slots, values.view(numbers))
    return distinct, summed
