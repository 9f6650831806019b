"""What is at a path: its stamp, its digest, and the other files that a native reader opens along with it."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat

# Where a stamp has the file's size, and the times of its last write and change.
STAMP_SIZE = 0
STAMP_MTIME = 1
STAMP_CTIME = 2

# The last is for Windows, where NUL and named pipes lie.
_DEVICES = ("/dev/", "/proc/", "/sys/", "\\\\.\\")
_LONGEST_PATH = 4096
# HDF5 marks a file as open in these first bytes.
_HDF5_SUPERBLOCK = 48
# In ONNX's protobuf, this precedes the name of the file that holds a tensor's external data.
_ONNX_LOCATION = b"\n\x08location\x12"


def as_path(argument: object) -> str | None:
    """The absolute path that an argument stands for. None if it is no path, or that of a device."""
    if not isinstance(argument, (str, bytes, os.PathLike)):
        return None
    try:
        text = os.fsdecode(argument)
        if not text or len(text) > _LONGEST_PATH or "\0" in text or "\n" in text:
            return None
        path = os.path.abspath(text)
        # After a link, `..` leads to the target's parent.
        if os.pardir in text and os.path.realpath(text) != os.path.realpath(path):
            path = os.path.realpath(text)
    except (OSError, TypeError, ValueError):
        return None
    if path.startswith(_DEVICES) and not path.startswith("/dev/shm/"):
        return None
    return path


def type_of(path: str) -> str | None:
    """What is at a path: "folder", "file" or None."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return None
    return "folder" if stat.S_ISDIR(mode) else "file"


def stamp_of(path: str) -> tuple[int, ...] | None:
    """A file's size, times and inode, or None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def digest_of(path: str) -> str:
    """A digest of a file's content, which opening an HDF5 file doesn't change."""
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        start = _HDF5_SUPERBLOCK if file.read(4) == b"\x89HDF" else 0
        file.seek(start)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_unchanged(path: str, seen: object) -> bool:
    """Whether a file still has the stamp or the digest of an event."""
    if isinstance(seen, str):
        return os.path.isfile(path) and digest_of(path) == seen
    return stamp_of(path) == seen


def log_of(path: str) -> str | None:
    """Where a database keeps the commits that are not in its main file yet. None for any other file."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(16)
        if head == b"SQLite format 3\0":
            database = os.path.realpath(path) if os.path.islink(path) else path
            return f"{database}-wal"
        if head[8:12] == b"DUCK":
            return f"{path}.wal"
    return None


def external_data_of(path: str) -> list[str]:
    """The files with an ONNX model's external data. The tracked program may have no onnx to parse it with."""
    if not path.endswith(".onnx"):
        return []
    names: set[bytes] = set()
    with contextlib.suppress(OSError, ValueError, IndexError), open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        offset = 0
        while (offset := data.find(_ONNX_LOCATION, offset)) >= 0:
            offset += len(_ONNX_LOCATION)
            length = data[offset]
            offset += 1
            if length >= 0x80:
                # The length takes a second byte from 128 on.
                length += (data[offset] << 7) - 0x80
                offset += 1
            names.add(data[offset : offset + length])
    return [os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in sorted(names)]
