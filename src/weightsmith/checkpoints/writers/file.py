"""A new file whose layout is known beforehand, so that several threads can fill it at once."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Self

_BUFFER_BYTES = 64 << 10
# The disk is told to start writing after this many bytes.
_WRITE_BACK_BYTES = 8 << 20
# On closing, fewer are enough. That helps the formats that write hundreds of small files.
_LAST_WRITE_BACK_BYTES = 64 << 10
_SYNC_FILE_RANGE_WRITE = 2


class PreallocatedFile:
    """Writes at given offsets, and has the disk start on them early, so that a later fsync is short.

    One lock serves where `pwrite` would: file systems take one for each buffered write anyway, and it
    keeps a thread that outlives a Ctrl-C from writing to a closed descriptor.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb", buffering=_BUFFER_BYTES)  # noqa: SIM115
        self._position = 0
        self._lock = threading.Lock()
        self._unsent = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, self._file:
            self._file.flush()
            if self._unsent >= _LAST_WRITE_BACK_BYTES:
                self._write_back()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write `data` at `offset`, from any thread."""
        with self._lock:
            # A seek would flush the buffer, in which small neighbours become one write.
            if offset != self._position:
                self._file.seek(offset)
            self._position = offset + self._file.write(data)
            self._unsent += len(data)
            if self._unsent >= _WRITE_BACK_BYTES:
                self._write_back()

    def _write_back(self) -> None:
        if start := _sync_file_range():
            self._unsent = 0
            # Only a hint: the fsync that follows reports any failure.
            start(self._file.fileno(), 0, 0, _SYNC_FILE_RANGE_WRITE)


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    """Linux's call to start writing a file's pages without waiting for them."""
    function = None
    if sys.platform == "linux":
        function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function
