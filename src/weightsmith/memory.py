"""This process's memory, and the machine's."""

import ctypes
import gc
import sys
from contextlib import suppress
from pathlib import Path

# A container's limit, under version 2 and version 1 of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def collect_seldom() -> None:
    """By default, Python scans a large library or checkpoint many times while it makes its objects."""
    gc.set_threshold(50_000)


def with_huge_pages(environment: dict[str, str]) -> dict[str, str]:
    """Has a new process's malloc ask for huge pages. Filling a large tensor then takes far fewer faults."""
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | environment


def give_back() -> None:
    """Return freed memory to the system. glibc would keep it, and a runtime's own allocator can't use it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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
