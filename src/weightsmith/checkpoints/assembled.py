"""Tensors that are put together, as they are read, from the blocks that several ranks saved."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightsmith.checkpoints.limits import refusal
from weightsmith.checkpoints.views import StoredTensor, boxes
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk


@dataclass(frozen=True, slots=True)
class Block:
    """A box of a tensor that one rank saved. `corner` has its first index on each axis."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    # Gives the tensor that holds the block. It is called only when the block is read.
    open: Callable[[], StoredTensor]
    # Where the block starts in that tensor. None if it is all of it.
    inner_corner: tuple[int, ...] | None = None


def fill(blocks: Sequence[Block], shape: tuple[int, ...]) -> bool:
    """Whether the blocks have as many elements as the shape. An overlap shows when they are read."""
    return sum(math.prod(block.shape) for block in blocks) == math.prod(shape)


class AssembledTensor(Tensor):
    """A tensor that is read from blocks which `fill` it. `path` and `name` are for messages."""

    __slots__ = ("_blocks", "_name", "_path")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], blocks: Sequence[Block], path: Path, name: str
    ) -> None:
        super().__init__(dtype, shape)
        self._blocks = sorted(blocks, key=lambda block: block.corner)
        self._path = path
        self._name = name

    def chunks(self) -> Iterator[Array]:
        if all(block.shape[1:] == self.shape[1:] and block.inner_corner is None for block in self._blocks):
            return rechunk(self._stack_blocks())
        return rechunk(self._tile_blocks())

    def _stack_blocks(self) -> Iterator[Array]:
        """Blocks of whole rows, as FSDP makes them, simply follow one another."""
        row = 0
        for block in self._blocks:
            if block.shape:
                if block.corner[0] != row:
                    raise self._overlap()
                row += block.shape[0]
            yield from block.open().chunks()

    def _tile_blocks(self) -> Iterator[Array]:
        """For any other blocks, fill one box of the tensor at a time from those that overlap it."""
        starts = np.array([block.corner for block in self._blocks])
        stops = starts + np.array([block.shape for block in self._blocks])
        opened: dict[int, StoredTensor] = {}
        for box in boxes(self.shape, range(len(self.shape)), 4 * CHUNK):
            low, high = np.array([(along.start, along.stop) for along in box]).T
            values = np.empty(high - low, self.dtype.storage)
            filled = np.zeros(high - low, bool)
            overlap_starts = np.maximum(starts, low)
            overlap_stops = np.minimum(stops, high)
            for index in np.flatnonzero((overlap_starts < overlap_stops).all(axis=1)).tolist():
                block = self._blocks[index]
                if index not in opened:
                    opened[index] = block.open()
                in_box = tuple(map(slice, overlap_starts[index] - low, overlap_stops[index] - low))
                first = overlap_starts[index] - starts[index] + (block.inner_corner or 0)
                opened[index].read_into(values[in_box], first.tolist())
                filled[in_box] = True
            # The blocks' sizes add up to the tensor's, so a gap here means an overlap somewhere.
            if not filled.all():
                raise self._overlap()
            yield values.reshape(-1)

    def _overlap(self) -> WeightsmithError:
        return refusal(self._path, f"a chunk of {self._name!r} overlaps another")
