"""Tuning this process's garbage collector and heap, and estimating the memory for jobs."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# What Python, torch and a model's library take.
LIBRARY_BYTES = 500_000_000
# What a job with a streamed model takes, from a small vocabulary to a large one.
_LEAST_STREAMED = 600_000_000
_MOST_STREAMED = 2_000_000_000
# A container's limit, under version 2 and version 1 of Linux's control groups.
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def collect_seldom() -> None:
    """Run the garbage collector less often.

    By default, it scans a large library or checkpoint many times while their objects are being made.
    """
    gc.set_threshold(50_000)


@contextmanager
def without_collecting(freeze: bool = False) -> Iterator[None]:
    """Pause the garbage collector for a block that makes many lasting objects.

    With `freeze`, it never scans what exists at the end of the block.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_collecting:
            gc.enable()


def release_memory() -> None:
    """Free what only reference cycles hold, such as a model, and return the memory to the system."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep it, and a runtime's own allocator can't use it."""
    _call_glibc("malloc_trim", 0)


def share_one_heap() -> None:
    """Have all threads allocate from one heap. Otherwise each has its own, which keeps what is freed."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


@contextmanager
def avoid_fragmentation() -> Iterator[None]:
    """Avoid heap fragmentation in a block that copies and frees many weights.

    Allocations from 1 MiB up are mapped separately. In the heap, each would leave a hole that stays.
    """
    trim_heap()
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # glibc no longer adapts these by itself, so they get the values at which it would arrive.
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20)
        trim_heap()


def available_memory() -> int:
    """The bytes that are free on the machine, or the container's limit if that is less."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for file in _CGROUP_LIMIT_FILES:
        # Without a limit, the file is missing or says "max".
        with suppress(OSError, ValueError):
            available = min(available, int(Path(file).read_bytes()))
    return available


def job_memory(parameters: int) -> int:
    """The most bytes that a job with a whole model takes: three times the float32 weights, and libraries."""
    return 3 * 4 * parameters + LIBRARY_BYTES


def expected_memory(parameters: int, can_stream: bool, budget: int) -> int:
    """The bytes that a job with a model takes when it has a budget of so many."""
    if is_streamed(parameters, can_stream, budget):
        return min(budget, _MOST_STREAMED)
    return job_memory(parameters)


def is_streamed(parameters: int, can_stream: bool, budget: int) -> bool:
    """Whether a job's model is left on disk, since it doesn't fit the budget."""
    return can_stream and job_memory(parameters) > budget


def least_memory(parameters: int, can_stream: bool) -> int:
    """With fewer bytes a job can't succeed. An export holds the model, and its runtime holds a copy."""
    whole = 2 * 4 * parameters + LIBRARY_BYTES
    return min(whole, _LEAST_STREAMED) if can_stream else whole


def _call_glibc(name: str, *arguments: int) -> None:
    """Call a function of the C library if it has one of this name, as only glibc does."""
    import ctypes

    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
