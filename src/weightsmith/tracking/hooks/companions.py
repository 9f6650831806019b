"""Files that a native reader opens because another file names them."""

from __future__ import annotations

import contextlib
import mmap
import os

# In ONNX's protobuf, this precedes the name of the file that holds a tensor's external data.
_LOCATION = b"\n\x08location\x12"


def log_of(path: str) -> str | None:
    """Where a database keeps the commits that are not in its main file yet. None for any other file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(16)
        if head == b"SQLite format 3\0":
            return f"{os.path.realpath(path) if os.path.islink(path) else path}-wal"
        if head[8:12] == b"DUCK":
            return f"{path}.wal"
    return None


def companions_of(path: str) -> list[str]:
    """An ONNX file's external data. The program that is watched may have no onnx to parse it with."""
    names: set[bytes] = set()
    if path.endswith(".onnx"):
        with contextlib.suppress(OSError, ValueError, IndexError), open(path, "rb") as file:
            data, at = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
            while (at := data.find(_LOCATION, at)) >= 0:
                at += len(_LOCATION) + 1
                # The length takes a second byte from 128 on.
                if (length := data[at - 1]) >= 0x80:
                    length, at = length - 0x80 + (data[at] << 7), at + 1
                names.add(data[at : at + length])
    return [os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in sorted(names)]
