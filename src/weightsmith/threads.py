"""Threads: a parallel map over tensors, and a background thread for a block.

Threads are enough for work on tensors, since reading, hashing and casting all release the GIL.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# More threads than this only wait for the disk, and each holds a few chunks.
MOST_THREADS = 4
# With smaller items, threads lose more time waiting for the GIL than they gain.
_MIN_AVERAGE_BYTES = 32 << 10
# A container's CPU time and the period that it is for, under version 2 and version 1 of control groups.
_CGROUP_QUOTA_FILES = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def usable_cores() -> int:
    """How many cores this process may run on, or its container's share of them if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _CGROUP_QUOTA_FILES:
        # Without a limit, the files are missing, or the quota is "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(file).read_text("ascii") for file in files).split())
            if quota > 0:
                cores = min(cores, -(-quota // period))
    return cores


def threads_for(sizes: Collection[int], threads: int | None) -> int | None:
    """`threads`, or 1 if items of these sizes in bytes are too small to gain from threads."""
    if sum(sizes) > _MIN_AVERAGE_BYTES * len(sizes):
        return threads
    return 1


def parallel_map(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> list[R]:
    """The result of `work` for each item, in order. After an error or Ctrl-C no further item starts.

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
        # Any entry stops the other threads.
        errors[-1] = interrupt
        raise
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(todo))]


@contextmanager
def in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `work` in a thread. When the block ends, set the event that `work` was given and wait for it."""
    finished = threading.Event()
    thread = threading.Thread(target=work, args=(finished,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
