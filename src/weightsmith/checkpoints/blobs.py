"""Runs of bytes in a file, read on demand. No file stays open between reads."""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.parallel import MOST_THREADS
from weightsmith.tensors.tensor import Array

# Gives `length` bytes from `start` in a new array.
ReadAt = Callable[[int, int], Array]

# Small reads are served from blocks. Opening the file for each of many small tensors would take longer
# than all other work on them.
_SMALL_READ = 4 << 10
_BLOCK = 64 << 10


class SourceFile:
    """A file as it was when the checkpoint was opened. Offsets into any later one would mean nothing."""

    __slots__ = ("_absolute", "_blocks", "_identity", "_lock", "path", "size")

    def __init__(self, path: Path) -> None:
        if "\0" in str(path):
            raise Malformed("it names a file with a NUL character")
        self.path = path
        self._absolute = os.path.abspath(path) if ".." not in path.parts else os.path.realpath(path)
        status = os.stat(self._absolute)
        self.size = status.st_size
        self._identity = (status.st_size, status.st_mtime_ns)
        self._blocks: dict[int, bytes] = {}
        self._lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        try:
            with io.FileIO(self._absolute) as stream:
                status = os.fstat(stream.fileno())
                if (status.st_size, status.st_mtime_ns) != self._identity:
                    raise WeightsmithError(
                        f"{self.path} changed while it was being read. Try again when it is complete."
                    )
                yield stream
        except OSError as error:
            raise WeightsmithError(f"{self.path} can't be read: {error.strerror or error}") from None

    def read(self, stream: io.RawIOBase, start: int, length: int) -> Array:
        if not 0 <= start <= self.size - length:
            raise refusal(self.path, f"it ends at byte {self.size:,}, before its data does (truncated)")
        data = read_array(stream, start, length)
        if data.size < length:
            raise refusal(self.path, "it was truncated while it was being read")
        return data

    def read_bytes(self, start: int, length: int) -> bytes:
        if length > _SMALL_READ or not 0 <= start < self.size - length:
            with self.open() as stream:
                return self.read(stream, start, length).tobytes()
        number, at = divmod(start, _BLOCK)
        with self._lock:
            block = self._blocks[number] = self._blocks.pop(number, b"") or self._read_block(number)
            # One block is kept for each thread, or they would keep taking it from each other.
            if len(self._blocks) > MOST_THREADS:
                del self._blocks[next(iter(self._blocks))]
        return block[at : at + length]

    def _read_block(self, number: int) -> bytes:
        """A block, and enough of the next that no small read crosses its end."""
        start = number * _BLOCK
        with self.open() as stream:
            return self.read(stream, start, min(_BLOCK + _SMALL_READ, self.size - start)).tobytes()

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        if 0 < length <= min(step, _SMALL_READ):
            yield np.frombuffer(self.read_bytes(start, length), np.uint8)
            return
        with self.open() as stream:
            for at in range(start, start + length, step):
                yield self.read(stream, at, min(step, start + length - at))


def read_array(stream: io.RawIOBase, start: int, length: int) -> Array:
    """Straight into a new array, which is short only at the end of the file."""
    data = np.empty(length, np.uint8)
    stream.seek(start)
    done = stream.readinto(data.data) or 0
    while done < length:
        more = stream.readinto(data[done:].data)
        if not more:
            return data[:done]
        done += more
    return data


class Blob(ABC):
    """The bytes of one storage, which any number of tensors view."""

    __slots__ = ("file", "size")

    def __init__(self, file: SourceFile, size: int) -> None:
        self.file = file
        self.size = size

    @abstractmethod
    def reader(self) -> AbstractContextManager[ReadAt]:
        """Random access. The checksum, if there is one, has been checked."""

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        """A range in arrays of `step` bytes. A wrong checksum is raised before the last one."""
        with self.reader() as read:
            for at in range(start, start + length, step):
                yield read(at, min(step, start + length - at))

    def read_bytes(self, start: int, length: int) -> bytes:
        return b"".join(piece.data for piece in self.pieces(start, length, 1 << 20))


class FileBlob(Blob):
    """Bytes without a checksum."""

    __slots__ = ("start",)

    def __init__(self, file: SourceFile, start: int, size: int) -> None:
        super().__init__(file, size)
        self.start = start

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        return self.file.pieces(self.start + start, length, step)

    def read_bytes(self, start: int, length: int) -> bytes:
        return self.file.read_bytes(self.start + start, length)

    @contextmanager
    def reader(self) -> Iterator[ReadAt]:
        with self.file.open() as stream:
            yield lambda at, length: self.file.read(stream, self.start + at, length)


class InnerFile(SourceFile):
    """A file inside an archive. Its `path` is only for messages."""

    __slots__ = ("_reader",)

    def __init__(self, path: Path, size: int, reader: Callable[[], AbstractContextManager[ReadAt]]) -> None:
        self.path, self.size, self._reader = path, size, reader
        self._blocks, self._lock = {}, threading.Lock()

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        with self._reader() as read:
            yield _InnerStream(read, self.size)

    def read(self, stream: io.RawIOBase, start: int, length: int) -> Array:
        if isinstance(stream, _InnerStream) and 0 <= start <= self.size - length:
            return stream.read_at(start, length)
        return super().read(stream, start, length)


class _InnerStream(io.RawIOBase):
    def __init__(self, read_at: ReadAt, size: int) -> None:
        self.read_at, self._size, self._position = read_at, size, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        length = left if size < 0 else min(size, left)
        self._position += length
        return self.read_at(self._position - length, length).tobytes() if length else b""


class Scratch:
    """A nameless temporary file, made on first use and gone with its last user, even after a kill."""

    def __init__(self) -> None:
        self._stream: io.RawIOBase | None = None
        self._lock = threading.Lock()
        self.size = 0

    def append(self, data: Array) -> None:
        import tempfile

        rest = data.reshape(-1).view(np.uint8)
        with self._lock:
            try:
                self._stream = self._stream or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._stream.seek(self.size)
                while rest.size:
                    rest = rest[self._stream.write(rest.data) :]
            except OSError as error:
                raise WeightsmithError(
                    f"A temporary file can't be written: {error.strerror}. Set TMPDIR to a folder with room."
                ) from None
            self.size += data.nbytes

    def read(self, start: int, length: int) -> Array:
        with self._lock:
            assert self._stream is not None
            return read_array(self._stream, start, length)

    def __del__(self) -> None:
        if self._stream is not None:
            self._stream.close()
