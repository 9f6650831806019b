"""Between dense tensors and the ascending positions of their kept elements, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor

# Says which of a chunk's elements are kept.
Keeps = Callable[[Array], Array]


def kept_values(tensor: Tensor, keeps: Keeps) -> Iterator[Array]:
    for chunk in tensor.chunks():
        # compress is several times quicker than indexing by booleans.
        yield chunk.compress(keeps(chunk))


def kept_positions(tensor: Tensor, keeps: Keeps) -> Iterator[Array]:
    """Indices into the flattened tensor."""
    for number, chunk in enumerate(tensor.chunks()):
        yield np.flatnonzero(keeps(chunk)) + number * CHUNK


class Cursor:
    """Reads a tensor in runs of any length."""

    def __init__(self, tensor: Tensor) -> None:
        self._chunks = tensor.chunks()
        self._rest: Array = np.empty(0, tensor.dtype.storage)

    def take(self, count: int) -> Array:
        """The next `count` elements, or fewer where the tensor ends."""
        parts = []
        while count > self._rest.size and (following := next(self._chunks, None)) is not None:
            parts.append(self._rest)
            count -= self._rest.size
            self._rest = following
        head, self._rest = self._rest[:count], self._rest[count:]
        return np.concatenate([*parts, head]) if parts else head

    def skip(self, count: int) -> None:
        for start in range(0, count, CHUNK):
            self.take(min(CHUNK, count - start))


def scatter(dtype: DType, size: int, entries: Iterable[tuple[Array, Array]]) -> Iterator[Array]:
    """A dense tensor's chunks, from runs of positions and their values. Positions ascend, below `size`."""
    start = 0
    chunk = np.zeros(min(CHUNK, size), dtype.storage)
    for positions, values in entries:
        while positions.size:
            inside = int(np.searchsorted(positions, start + chunk.size))
            chunk[positions[:inside] - start] = values[:inside]
            positions, values = positions[inside:], values[inside:]
            if positions.size:
                yield chunk
                start += CHUNK
                chunk = np.zeros(min(CHUNK, size - start), dtype.storage)
    if size:
        yield chunk
    for later in range(start + CHUNK, size, CHUNK):
        yield np.zeros(min(CHUNK, size - later), dtype.storage)
