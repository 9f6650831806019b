"""`prune`: zeroing the smallest weights, overall, in each tensor or two of every four; and counting zeros.

Pruning by sparsity needs the exact k smallest magnitudes among tensors that don't fit in memory. A float's
bits, without the sign, sort as its magnitude does, with NaN last. So histograms of the leading bits narrow
down where the k-th lies, until few enough candidates are left to gather and select among.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.artifact import Prune
from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.dtypes import FLOAT32, FLOAT64, DType
from weightsmith.tensors.elements import ZeroCount, bits, count_zeros, has_zero, keep_where, values
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import matching

# The most candidates for a threshold that are gathered in memory.
MOST_CANDIDATES = 1 << 21
# The most elements in a kernel. 2:4 holds four input channels of a kernel in memory at once.
LARGEST_KERNEL = 1 << 20
# How many bits of the magnitudes one histogram tells apart.
_DIGIT_BITS = 16


@dataclass(frozen=True, slots=True)
class _Cut:
    """What to prune from one tensor: every magnitude under `threshold`, and the first `ties` equal to it."""

    # The dtype in whose bits `threshold` is written.
    sort_dtype: DType
    threshold: int
    ties: int


def prune(weights: Weights, spec: Prune, threads: int | None = None) -> Weights:
    """The weights with the pruned elements as +0. Thresholds are found now, and applied as tensors stream."""
    tensors = _tensors_to_prune(weights, spec)
    pruned: dict[Tensor, Tensor]
    sparsity = spec.sparsity
    if sparsity is None:
        pruned = {tensor: _TwoOfFour(tensor) for tensor in tensors}
    else:
        if spec.scope == "global":
            cuts = _find_cuts(tensors, round(sparsity * sum(tensor.size for tensor in tensors)), threads)
        else:
            cuts = map_tensors(lambda tensor: _layer_cut(tensor, sparsity), tensors, threads)
        pruned = {tensor: _Thresholded(tensor, cut) for tensor, cut in zip(tensors, cuts, strict=True)}
    return weights.wrap(lambda tensor: pruned.get(tensor, tensor))


def measure_sparsity(weights: Weights, threads: int | None = None) -> dict[str, Any]:
    """JSON data on the zeros of either sign, in total and by tensor. The totals count a tied tensor once."""
    return sparsity_of(weights, count_all_zeros(weights, threads))


def count_all_zeros(weights: Weights, threads: int | None) -> dict[Tensor, ZeroCount]:
    """Stream each distinct tensor once, and count its zeros."""
    distinct = list(weights.names_by_tensor())
    return dict(zip(distinct, map_tensors(count_zeros, distinct, threads), strict=True))


def sparsity_of(weights: Weights, counts: Mapping[Tensor, ZeroCount]) -> dict[str, Any]:
    """The same as `measure_sparsity`, for a caller that has counted already."""
    zeros = sum(count.total for count in counts.values())
    totals = _sparsity_row(zeros, sum(tensor.size for tensor in counts))
    tensors = {name: _sparsity_row(counts[tensor].total, tensor.size) for name, tensor in weights.items()}
    return totals | {"tensors": tensors}


def describe_sparsity(measured: Mapping[str, Any]) -> str:
    """A phrase such as `89.7% zeros`. It says 100% only if every element is zero."""
    percent = round(100 * measured["sparsity"], 1)
    if measured["zeros"] < measured["elements"]:
        percent = min(percent, 99.9)
    return f"{percent:g}% zeros"


def _sparsity_row(zeros: int, elements: int) -> dict[str, Any]:
    sparsity = round(zeros / elements, 6) if elements else 0.0
    return {"zeros": zeros, "elements": elements, "sparsity": sparsity}


def _tensors_to_prune(weights: Weights, spec: Prune) -> list[Tensor]:
    """The distinct tensors to prune, in order. A glob for any name of a tied tensor holds for the tensor."""
    if spec.only:
        wanted: set[Tensor] = set()
        for glob in spec.only:
            wanted |= _prunable_matches(weights, glob, spec)
    else:
        wanted = {tensor for tensor in weights.values() if len(tensor.shape) > 1 and _can_prune(tensor, spec)}
        if not wanted:
            raise WeightsmithError(
                f"prune: there is nothing to prune. {_requirement(spec)} Without `only`, it takes those "
                "of two or more dimensions."
            )
    wanted -= {weights[name] for name in matching(weights, spec.except_, "prune.except")}
    if not wanted:
        raise WeightsmithError("prune.except leaves nothing to prune")
    return [tensor for tensor in weights.names_by_tensor() if tensor in wanted]


def _prunable_matches(weights: Weights, glob: str, spec: Prune) -> set[Tensor]:
    """The tensors that one glob of `prune.only` chooses. There must be some."""
    names = matching(weights, [glob], "prune.only")
    prunable = {weights[name] for name in names if _can_prune(weights[name], spec)}
    # `encoder.*` means the matrices there, not BatchNorm's statistics; `*.bias` can only mean vectors.
    if any(len(weights[name].shape) > 1 for name in names):
        prunable = {tensor for tensor in prunable if len(tensor.shape) > 1}
    if not prunable:
        matches = listing(f"{name} ({weights[name]!r})" for name in weights if name in names)
        raise WeightsmithError(f"prune.only: '{glob}' matches only {matches}. {_requirement(spec)}")
    return prunable


def _can_prune(tensor: Tensor, spec: Prune) -> bool:
    if not (tensor.dtype.is_floating and has_zero(tensor.dtype) and tensor.size):
        return False
    if spec.pattern is None:
        return True
    if not tensor.shape:
        return False
    channels = tensor.shape[1] if len(tensor.shape) > 1 else tensor.shape[0]
    return channels % 4 == 0 and math.prod(tensor.shape[2:]) <= LARGEST_KERNEL


def _requirement(spec: Prune) -> str:
    if spec.pattern:
        return "2:4 needs floating tensors whose input channels (the second axis) are a multiple of 4."
    return "Pruning needs floating tensors."


class _Thresholded(Tensor):
    """A tensor with the elements that its cut names set to +0."""

    __slots__ = ("_cut", "_tensor")

    def __init__(self, tensor: Tensor, cut: _Cut) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor
        self._cut = cut

    def chunks(self) -> Iterator[Array]:
        threshold = self._cut.threshold
        ties = self._cut.ties
        if threshold == 0:
            # More weights are zero already than the sparsity asks for. Pruning them only turns -0.0 into +0.
            threshold = 1
            ties = 0
        for chunk in self._tensor.chunks():
            sizes = _magnitudes(chunk, self.dtype, self._cut.sort_dtype)
            kept = sizes >= threshold
            if ties:
                first = np.flatnonzero(sizes == threshold)[:ties]
                kept[first] = False
                ties -= first.size
            yield keep_where(chunk, kept)


class _TwoOfFour(Tensor):
    """A tensor with the two smallest of every four elements set to +0.

    The groups of four run along the input channels, at each output and kernel position, as GPUs need them.
    """

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor

    def chunks(self) -> Iterator[Array]:
        return rechunk(self._blocks())

    def _blocks(self) -> Iterator[Array]:
        sort_dtype = _common_dtype([self])
        kernel = math.prod(self.shape[2:])
        # A block must hold whole groups, so its size is a multiple of four kernels.
        block_size = 4 * kernel * max(CHUNK // (4 * kernel), 1)
        for block in rechunk(self._tensor.chunks(), block_size):
            groups = _magnitudes(block, self.dtype, sort_dtype).reshape(-1, 4, kernel)
            members = np.ascontiguousarray(groups.swapaxes(0, 1))
            # A member is kept if it beats two of the other three. The later one wins a tie.
            wins = np.zeros(members.shape, np.uint8)
            for earlier, later in combinations(range(4), 2):
                larger = members[earlier] > members[later]
                wins[earlier] += larger
                wins[later] += ~larger
            kept = np.stack(list((wins >= 2) & (members != 0)), axis=1)
            yield keep_where(block, kept.reshape(-1))


def _common_dtype(tensors: Sequence[Tensor]) -> DType:
    """A dtype that holds all these tensors' values exactly, and whose bits sort."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 and tensors[0].dtype.itemsize > 1:
        return tensors[0].dtype
    if FLOAT64 in dtypes:
        return FLOAT64
    return FLOAT32


def _magnitudes(chunk: Array, dtype: DType, sort_dtype: DType) -> Array:
    """The elements' bits in `sort_dtype`, without the sign: integers that sort as the magnitudes do."""
    if dtype is not sort_dtype:
        with np.errstate(invalid="ignore"):
            chunk = values(chunk, dtype).astype(sort_dtype.storage, copy=False)
    unsigned: Array = bits(chunk) & ((1 << (8 * sort_dtype.itemsize - 1)) - 1)
    return unsigned


def _layer_cut(tensor: Tensor, sparsity: float) -> _Cut:
    (cut,) = _find_cuts([tensor], round(sparsity * tensor.size), threads=1)
    return cut


def _find_cuts(tensors: Sequence[Tensor], count: int, threads: int | None) -> list[_Cut]:
    """A cut for each tensor, which together prune exactly `count` elements. Among equals the earlier go."""
    sort_dtype = _common_dtype(tensors)
    if count == 0:
        return [_Cut(sort_dtype, 0, 0)] * len(tensors)
    window = _Window(sort_dtype, 0, 8 * sort_dtype.itemsize - 1)
    inside = sum(tensor.size for tensor in tensors)
    # From here on, `count` is the number still to prune after all the magnitudes below the window.
    while inside > MOST_CANDIDATES and window.free_bits:
        shift = max(window.free_bits - _DIGIT_BITS, 0)
        histogram = _histogram(tensors, window, shift, threads)
        cumulative = np.cumsum(histogram)
        digit = int(np.searchsorted(cumulative, count))
        inside = int(histogram[digit])
        count -= int(cumulative[digit]) - inside
        window = _Window(sort_dtype, window.start + (digit << shift), shift)

    if window.free_bits:
        candidates = map_tensors(window.gather, tensors, threads)
        ranked = np.concatenate(candidates)
        ranked.partition(count - 1)
        offset = int(ranked[count - 1])
        count -= int(np.count_nonzero(ranked < offset))
        threshold = window.start + offset
        tie_counts = [int(np.count_nonzero(offsets == offset)) for offsets in candidates]
    else:
        threshold = window.start
        tie_counts = map_tensors(window.count, tensors, threads)

    cuts = []
    for ties in tie_counts:
        if ties <= count:
            cuts.append(_Cut(sort_dtype, threshold + 1, 0))
            count -= ties
        else:
            cuts.append(_Cut(sort_dtype, threshold, count))
            count = 0
    return cuts


@dataclass(frozen=True, slots=True)
class _Window:
    """The magnitudes from `start` on that differ from it only in their last `free_bits`."""

    sort_dtype: DType
    start: int
    free_bits: int

    def offsets(self, tensor: Tensor) -> Iterator[Array]:
        """How far past `start` the tensor's magnitudes in the window are."""
        for chunk in tensor.chunks():
            offsets = _magnitudes(chunk, tensor.dtype, self.sort_dtype)
            if self.free_bits < 8 * self.sort_dtype.itemsize - 1:
                # Smaller magnitudes wrap around, so one comparison checks both ends.
                offsets -= self.start
                offsets = offsets.compress(offsets < (1 << self.free_bits))
            yield offsets

    def gather(self, tensor: Tensor) -> Array:
        return np.concatenate([np.empty(0, f"<u{self.sort_dtype.itemsize}"), *self.offsets(tensor)])

    def count(self, tensor: Tensor) -> int:
        return sum(offsets.size for offsets in self.offsets(tensor))


def _histogram(tensors: Sequence[Tensor], window: _Window, shift: int, threads: int | None) -> Array:
    """How many of the window's magnitudes have each value of `offset >> shift`."""
    by_thread: dict[int, Array] = {}

    def add(tensor: Tensor) -> None:
        counts = by_thread.get(threading.get_ident())
        if counts is None:
            counts = by_thread[threading.get_ident()] = np.zeros(1 << _DIGIT_BITS, np.int64)
        for offsets in window.offsets(tensor):
            offsets >>= shift
            digits = offsets.astype(np.intp)
            # bincount is quicker per element, but pays for every bin, however small the tensor.
            if digits.size < counts.size // 4:
                np.add.at(counts, digits, 1)
            else:
                counts += np.bincount(digits, minlength=counts.size)

    map_tensors(add, tensors, threads)
    total: Array = np.sum(list(by_thread.values()), axis=0)
    return total
