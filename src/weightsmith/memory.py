"""This process's memory, and the machine's."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A container's limit, under version 2 and version 1 of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def collect_seldom() -> None:
    """By default, Python scans a large library or checkpoint many times while it makes its objects."""
    gc.set_threshold(50_000)


@contextmanager
def without_collecting(freeze: bool = False) -> Iterator[None]:
    """For a block that makes many lasting objects, which the collector would scan again and again.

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


def with_huge_pages(environment: dict[str, str]) -> dict[str, str]:
    """Has a new process's malloc ask for huge pages. Filling a large tensor then takes far fewer faults."""
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | environment


def give_back() -> None:
    """Free what only cycles hold, such as a model, and return it to the system."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep it, and a runtime's own allocator can't use it."""
    _call_glibc("malloc_trim", 0)


@contextmanager
def leaving_no_holes() -> Iterator[None]:
    """For a block that copies and frees many weights. In the heap, each would leave a hole that stays."""
    trim_heap()
    _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # glibc no longer adapts these by itself, so they get the values at which it would arrive.
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20)
        trim_heap()


def _call_glibc(name: str, *arguments: int) -> None:
    import ctypes

    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def available_memory() -> int:
    import psutil

    found = [int(psutil.virtual_memory().available)]
    for limit in _LIMITS:
        with suppress(OSError, ValueError):
            found.append(int(Path(limit).read_text()))
    return min(found)


def job_memory(parameters: int) -> int:
    """What a job with a model takes at its peak: three times the float32 weights, and the libraries."""
    return 3 * 4 * parameters + 500_000_000
