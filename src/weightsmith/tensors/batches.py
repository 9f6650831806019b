"""The bytes of many tensors. Large ones are streamed on threads, and small ones are read in batches."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TypeVar

from weightsmith.progress import Advance, counted_map, counting, ignore
from weightsmith.tensors.tensor import Tensor
from weightsmith.threads import parallel_map, threads_for

R = TypeVar("R")
Pieces = Iterable[bytes | memoryview]

# Up to this many bytes, starting a tensor's stream takes longer than the work on its elements.
SMALL = 16 << 10
# How many small tensors are read together.
BATCH = 128


def map_tensors(
    work: Callable[[Tensor], R], tensors: Collection[Tensor], threads: int | None = None
) -> list[R]:
    """Call `work` for each tensor, on threads if the tensors are large enough for that to pay."""
    sizes = [tensor.nbytes for tensor in tensors]
    return counted_map(work, list(tensors), sizes, threads_for(sizes, threads))


def map_bytes(
    work: Callable[[int, Pieces], R], tensors: Sequence[Tensor], threads: int | None = None
) -> list[R]:
    """Call `work(index, pieces)` with each tensor's bytes, and return the results in the tensors' order.

    There is always at least one piece.
    """
    sizes = [tensor.nbytes for tensor in tensors]

    def run(batch: range) -> list[R]:
        if sizes[batch.start] > SMALL:
            return [work(batch.start, tensor_bytes(tensors[batch.start], advance))]
        results = []
        for index, data in zip(batch, read_small(tensors[batch.start : batch.stop]), strict=True):
            if len(data) != sizes[index]:
                raise _wrong_size(tensors[index], sizes[index] - len(data))
            results.append(work(index, (data,)))
        advance(sum(sizes[batch.start : batch.stop]))
        return results

    with counting(sum(sizes)) as advance:
        return list(chain.from_iterable(parallel_map(run, _batches(sizes), threads_for(sizes, threads))))


def read_small(tensors: Iterable[Tensor]) -> list[bytes]:
    """The bytes of each of some small tensors, whatever their classes."""
    runs = [list(run) for _, run in groupby(tensors, type)]
    return [data for run in runs for data in run[0].read_batch(run)]


def tensor_bytes(tensor: Tensor, advance: Advance = ignore) -> Iterator[memoryview]:
    """Stream a tensor's bytes. Raises unless there are exactly `nbytes`: writers compute offsets from it."""
    left = tensor.nbytes
    for chunk in tensor.chunks():
        left -= chunk.nbytes
        if left < 0:
            break
        yield chunk.view("u1").data
        advance(chunk.nbytes)
    if left:
        raise _wrong_size(tensor, left)


def _batches(sizes: Sequence[int]) -> Iterator[range]:
    """The indices of each batch: up to BATCH small neighbours, or one large tensor."""
    start = 0
    for is_small, run in groupby(size <= SMALL for size in sizes):
        end = start + len(list(run))
        step = BATCH if is_small else 1
        for first in range(start, end, step):
            yield range(first, min(first + step, end))
        start = end


def _wrong_size(tensor: Tensor, missing: int) -> ValueError:
    if missing > 0:
        return ValueError(f"a tensor of {tensor!r} yielded too few bytes")
    return ValueError(f"a tensor of {tensor!r} yielded too many bytes")
