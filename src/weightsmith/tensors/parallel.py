"""Work over many tensors on a few threads. Reading, hashing and casting all release the GIL."""

import os
import threading
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# More threads than this only wait for the disk, and each holds a few chunks.
MOST_THREADS = 4
# With smaller items, threads lose more time waiting for the GIL than they gain.
_LEAST_BYTES_EACH = 32 << 10


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def threads_for(sizes: Collection[int], threads: int | None) -> int | None:
    """How many of the threads pay for work on items of these sizes in bytes."""
    return threads if sum(sizes) > _LEAST_BYTES_EACH * len(sizes) else 1


def parallel_map(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> list[R]:
    """`work` for each item, in the items' order. After an error or Ctrl-C no further item starts.

    An executor would keep a future for each of 100,000 tensors, and make Ctrl-C wait for its threads.
    """
    todo = list(items)
    count = min(threads or usable_cores(), MOST_THREADS, len(todo))
    if count <= 1:
        return [work(item) for item in todo]
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    indices = iter(range(len(todo)))
    claim = threading.Lock()

    def drain() -> None:
        while not errors:
            with claim:
                index = next(indices, None)
            if index is None:
                return
            try:
                results[index] = work(todo[index])
            except Exception as error:
                errors[index] = error

    others = [threading.Thread(target=drain, daemon=True) for _ in range(count - 1)]
    try:
        for thread in others:
            thread.start()
        drain()
        for thread in others:
            thread.join()
    except BaseException as interrupt:
        errors[-1] = interrupt
        raise
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(todo))]
