"""Lazy changes to one stored tensor, in peft's order and precision, so that the bits are peft's too."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.transforms.arithmetic import (
    BlockFunction,
    blockwise,
    read_values,
    with_norms,
    working_dtype,
)
from weightsmith.transforms.cast_kernels import round_to, to_working
from weightsmith.transforms.lora.adapter import TrainedTokens
from weightsmith.transforms.lora.targets import Addition
from weightsmith.transforms.source_model import Piece

# A stack of experts has one pair of factors, which each of its stored matrices would otherwise read again.
_recent_values = lru_cache(maxsize=4)(read_values)


def can_add(addition: Addition, piece: Piece, stored: Tensor) -> bool:
    """Whether `with_addition` can handle the way in which this block of the parameter is stored."""
    if piece.is_whole(stored.shape) and addition.stacked is None:
        return addition.layer.magnitude is None or math.prod(piece.size) == _size_of(addition)
    rank = len(piece.size)
    if addition.layer.magnitude is not None or rank != (2 if addition.stacked is None else 3):
        return False
    return sorted(piece.axes[-2:]) == [rank - 2, rank - 1] and len(piece.axes) <= rank


def with_addition(
    stored: Tensor, addition: Addition, piece: Piece, dtype: DType, rounds_first: bool
) -> Tensor:
    """The tensor plus its share of the layer's product. `rounds_first` rounds that before the sum."""
    magnitude = addition.layer.magnitude
    if magnitude is None:
        return _WeightPlusProduct(stored, addition, piece, dtype, rounds_first)
    # DoRA scales each output of the unrounded sum to its own norm.
    total = _WeightPlusProduct(stored, addition, piece, working_dtype(dtype), rounds_first=False)
    output_axis = 1 if addition.is_transposed else 0
    return with_norms(total, magnitude, output_axis, dtype)


def with_block(
    stored: Tensor, values: Tensor, piece: Piece, dtype: DType, added: float | None = None
) -> Tensor:
    """The tensor with a parameter's block of `values` in place. With `added`, that multiple is added."""

    def pieces() -> Iterator[Array]:
        spans = tuple(slice(start, start + size) for start, size in zip(piece.start, piece.size, strict=True))
        others = [axis for axis in range(len(spans)) if axis not in piece.axes]
        shape = [piece.size[axis] for axis in piece.axes]
        block = _recent_values(values)[spans].transpose(*others, *piece.axes).reshape(shape)
        place = tuple(
            slice(start, start + size) for start, size in zip(piece.stored_start, shape, strict=True)
        )
        result = read_values(stored).astype(working_dtype(dtype).storage)
        result[place] = block if added is None else result[place] + block * added
        yield round_to(result.reshape(-1), dtype)

    return StreamTensor(dtype, stored.shape, pieces)


def with_rows(stored: Tensor, tokens: TrainedTokens, dtype: DType, rows: int) -> Tensor:
    """An embedding with the trained tokens' rows in place. It may grow to `rows`, by those tokens alone."""
    width = stored.shape[1]

    def padded() -> Iterator[Array]:
        yield from stored.chunks()
        yield np.zeros((rows - stored.shape[0]) * width, stored.dtype.storage)

    def prepare() -> BlockFunction:
        trained = read_values(tokens.rows)
        indices = np.array(tokens.indices)

        def replace(box: Sequence[range], block: Array) -> Array:
            inside = (indices >= box[0].start) & (indices < box[0].stop)
            result = block.copy()
            result[indices[inside] - box[0].start] = trained[inside, box[1].start : box[1].stop]
            return result

        return replace

    return blockwise(StreamTensor(stored.dtype, (rows, width), padded), dtype, prepare)


def with_zeros(stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A small tensor, extended with zeros or cut to another shape."""

    def pieces() -> Iterator[Array]:
        shared = tuple(slice(min(sizes)) for sizes in zip(stored.shape, shape, strict=True))
        result = np.zeros(shape, stored.dtype.storage)
        result[shared] = stored.array()[shared]
        yield result.reshape(-1)

    return StreamTensor(stored.dtype, shape, pieces)


def _size_of(addition: Addition) -> int:
    return addition.layer.up.shape[0] * math.prod(addition.layer.down.shape[1:])


class _WeightPlusProduct(Tensor):
    """A weight plus `scaling × up @ down`, of which only one chunk's rows exist at a time.

    The weight is seen as one matrix. Each of the piece's own matrices adds to a run of its rows.
    """

    __slots__ = ("_addition", "_piece", "_rounds_first", "_weight")

    def __init__(
        self, weight: Tensor, addition: Addition, piece: Piece, dtype: DType, rounds_first: bool
    ) -> None:
        super().__init__(dtype, weight.shape)
        self._weight = weight
        self._addition = addition
        self._piece = piece
        self._rounds_first = rounds_first

    def chunks(self) -> Iterator[Array]:
        products = self._products()
        product = next(products, None)
        for number, chunk in enumerate(self._weight.chunks()):
            total = to_working(chunk, self._weight.dtype).astype(working_dtype(self.dtype).storage)
            start = number * CHUNK
            while product is not None and product[0] < start + chunk.size:
                first, left, right = product
                last = first + left.shape[0] * right.shape[1]
                low, high = max(first, start), min(last, start + chunk.size)
                with np.errstate(all="ignore"):
                    total[low - start : high - start] += self._elements(left, right, low - first, high - low)
                if high < last:
                    break
                product = next(products, None)
            yield round_to(total, self.dtype)

    def _elements(self, left: Array, right: Array, start: int, size: int) -> Array:
        """A run of the scaled product's elements, in C order."""
        width = right.shape[1]
        # The run starts `skipped` elements into `row`, and reaches into `count` rows.
        row, skipped = divmod(start, width)
        count = math.ceil((skipped + size) / width)
        # BLAS multiplies a single row with another routine, which rounds differently. So take two.
        if count == 1 and row:
            row -= 1
            skipped += width
            count = 2
        elements: Array = (left[row : row + count] @ right).reshape(-1)[skipped : skipped + size]
        elements *= self._addition.layer.scaling
        if self._rounds_first:
            return to_working(round_to(elements, self.dtype), self.dtype)
        return elements

    def _products(self) -> Iterator[tuple[int, Array, Array]]:
        """For each of the piece's matrices: its first element in the weight, and its two factors."""
        piece, addition = self._piece, self._addition
        if addition.stacked is None and len(piece.size) != 2:
            # A convolution, which is stored whole.
            yield 0, *self._factors(0)
            return
        rows, columns = (
            slice(start, start + size) for start, size in zip(piece.start[-2:], piece.size[-2:], strict=True)
        )
        *stored_matrix, first_row, first_column = piece.stored_start
        height, width = self.shape[-2:]
        for offset in range(1 if addition.stacked is None else piece.size[0]):
            left, right = self._factors(0 if addition.stacked is None else piece.start[0] + offset)
            left, right = left[rows], right[:, columns]
            if piece.axes[-2] > piece.axes[-1]:
                left, right = right.T, left.T
            right = np.pad(right, ((0, 0), (first_column, width - first_column - right.shape[1])))
            row = (sum(stored_matrix) + offset) * height + first_row
            yield row * width, np.ascontiguousarray(left), np.ascontiguousarray(right)

    def _factors(self, expert: int) -> tuple[Array, Array]:
        """Two matrices whose product is one of the parameter's, the right way round."""
        layer = self._addition.layer
        experts = self._addition.stacked or 1
        # peft keeps the experts' `down` one after another, and interleaves the columns of their `up`.
        left = _recent_values(layer.up).reshape(layer.up.shape[0], layer.rank, experts)[:, :, expert]
        right = _recent_values(layer.down).reshape(experts, layer.rank, -1)[expert]
        if self._addition.is_transposed:
            left, right = right.T, left.T
        storage = working_dtype(self.dtype).storage
        return np.ascontiguousarray(left, storage), np.ascontiguousarray(right, storage)
