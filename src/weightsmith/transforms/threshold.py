"""The exact k smallest magnitudes among tensors that don't fit in memory.

A float's bits, without the sign, sort as its magnitude does, with NaN last. So histograms of the leading
bits narrow down where the k-th lies, until few enough candidates are left to gather and select among.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.tensors.batches import map_tensors
from weightsmith.tensors.bits import bits
from weightsmith.tensors.dtypes import FLOAT32, FLOAT64, DType
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.values import values

_DIGIT_BITS = 16
MOST_CANDIDATES = 1 << 21


@dataclass(frozen=True, slots=True)
class Cut:
    """What goes from one tensor: every magnitude under `threshold`, and the first `ties` equal to it."""

    scale: DType
    threshold: int
    ties: int


def common_scale(tensors: Sequence[Tensor]) -> DType:
    """A dtype that holds all these tensors' values exactly, and whose bits sort."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 and tensors[0].dtype.itemsize > 1:
        return tensors[0].dtype
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def magnitudes(chunk: Array, dtype: DType, scale: DType) -> Array:
    """Unsigned integers in the order of the elements' magnitudes."""
    if dtype is not scale:
        with np.errstate(invalid="ignore"):
            chunk = values(chunk, dtype).astype(scale.storage, copy=False)
    unsigned: Array = bits(chunk) & ((1 << (8 * scale.itemsize - 1)) - 1)
    return unsigned


def find_cuts(tensors: Sequence[Tensor], count: int, threads: int | None) -> list[Cut]:
    """Cuts that remove exactly `count` elements. Among equals the earlier go first."""
    scale = common_scale(tensors)
    if count == 0:
        return [Cut(scale, 0, 0)] * len(tensors)
    window = _Window(scale, 0, 8 * scale.itemsize - 1)
    inside = sum(tensor.size for tensor in tensors)
    while inside > MOST_CANDIDATES and window.free_bits:
        shift = max(window.free_bits - _DIGIT_BITS, 0)
        histogram = _histogram(tensors, window, shift, threads)
        cumulative = np.cumsum(histogram)
        digit = int(np.searchsorted(cumulative, count))
        inside = int(histogram[digit])
        count -= int(cumulative[digit]) - inside
        window = _Window(scale, window.start + (digit << shift), shift)

    if window.free_bits:
        found = map_tensors(window.gather, tensors, threads)
        ranked = np.concatenate(found)
        ranked.partition(count - 1)
        offset = int(ranked[count - 1])
        count -= int(np.count_nonzero(ranked < offset))
        threshold = window.start + offset
        equals = [int(np.count_nonzero(offsets == offset)) for offsets in found]
    else:
        threshold = window.start
        equals = map_tensors(window.count, tensors, threads)

    cuts = []
    for equal in equals:
        cuts.append(Cut(scale, threshold + 1, 0) if equal <= count else Cut(scale, threshold, count))
        count -= min(equal, count)
    return cuts


@dataclass(frozen=True, slots=True)
class _Window:
    """The magnitudes from `start` on that differ from it only in their last `free_bits`."""

    scale: DType
    start: int
    free_bits: int

    def offsets(self, tensor: Tensor) -> Iterator[Array]:
        """How far past `start` the tensor's magnitudes in the window are."""
        for chunk in tensor.chunks():
            offsets = magnitudes(chunk, tensor.dtype, self.scale)
            if self.free_bits < 8 * self.scale.itemsize - 1:
                # Smaller magnitudes wrap around, so one comparison checks both ends.
                offsets -= self.start
                offsets = offsets.compress(offsets < (1 << self.free_bits))
            yield offsets

    def gather(self, tensor: Tensor) -> Array:
        return np.concatenate([np.empty(0, f"<u{self.scale.itemsize}"), *self.offsets(tensor)])

    def count(self, tensor: Tensor) -> int:
        return sum(offsets.size for offsets in self.offsets(tensor))


def _histogram(tensors: Sequence[Tensor], window: _Window, shift: int, threads: int | None) -> Array:
    by_thread: dict[int, Array] = {}

    def add(tensor: Tensor) -> None:
        if (counts := by_thread.get(threading.get_ident())) is None:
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
