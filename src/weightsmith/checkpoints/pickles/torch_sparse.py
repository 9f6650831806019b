"""torch's sparse layouts, as the dense tensors that they stand for.

Reading one holds its stored indices and values in memory, but never the dense tensor.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.inert import Global, Unreadable
from weightsmith.checkpoints.limits import PastLimit, refusal
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor

_COMPRESSED = ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")


def densified(layout: Any, parts: Any) -> Tensor | Unreadable:
    name = layout.name if isinstance(layout, Global) else layout
    if name != "torch.sparse_coo" and name not in _COMPRESSED:
        return Unreadable("has a sparse layout that is not supported. Save it after to_dense().")
    count = 3 if name in _COMPRESSED else 2
    stored, shape = parts[:count], checked_shape(parts[count])
    for part in stored:
        if isinstance(part, Unreadable):
            return part
        # An expanded part could ask for any amount of memory.
        if not isinstance(part, StoredTensor) or part.nbytes > max(part.blob.size, CHUNK):
            raise ValueError
    if any(part.dtype.name not in ("int32", "int64") for part in stored[:-1]):
        raise ValueError
    if math.prod(shape) > limits.UNSTORED_ELEMENTS:
        raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for a sparse tensor")
    return _SparseTensor(name, shape, stored[:-1], stored[-1])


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
    [coordinates] = indices
    rank, count = coordinates.shape
    if values_shape != (count, *shape[rank:]):
        raise ValueError
    rows = np.ravel_multi_index(tuple(coordinates), shape[:rank]) if rank else np.zeros(count, np.int64)
    return _with_dense_axes(np.asarray(rows), shape[rank:])


def _compressed_positions(
    layout: str, shape: tuple[int, ...], values_shape: tuple[int, ...], *indices: Array
) -> Array:
    """The shape is batch axes, rows, columns, dense axes; the values have a block for each index."""
    ends, others = indices
    batch, count = others.shape[:-1], others.shape[-1]
    rows, columns, *dense = shape[len(batch) :]
    block = values_shape[others.ndim :][:2] if layout.endswith(("bsr", "bsc")) else ()
    height, width = block or (1, 1)
    by_rows = layout.endswith("r")
    lines = rows // height if by_rows else columns // width
    if values_shape != (*batch, count, *block, *dense) or ends.shape != (*batch, lines + 1):
        raise ValueError
    lengths = np.diff(ends).reshape(-1, lines)
    if shape[: len(batch)] != batch or ((lengths < 0) | (lengths > count)).any():
        raise ValueError
    if (lengths.sum(axis=1) != count).any() or others.min() < 0 or others.max() >= max(rows, columns):
        raise ValueError
    matrix, line = np.divmod(np.repeat(np.arange(lengths.size), lengths.reshape(-1)), lines)
    row, column = (line, others.reshape(-1)) if by_rows else (others.reshape(-1), line)
    coordinates = (
        matrix[:, None, None],
        row[:, None, None] * height + np.arange(height)[:, None],
        column[:, None, None] * width + np.arange(width),
    )
    positions = np.ravel_multi_index(coordinates, (math.prod(batch), rows, columns))
    return _with_dense_axes(np.asarray(positions).reshape(-1), tuple(dense))


def _with_dense_axes(positions: Array, dense: tuple[int, ...]) -> Array:
    run = math.prod(dense)
    return positions if run == 1 else (positions[:, None] * run + np.arange(run)).reshape(-1)


def _coalesced(positions: Array, values: Array, dtype: DType) -> tuple[Array, Array]:
    """Values at one position add up, in the order in which they are stored."""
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
