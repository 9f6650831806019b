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
from weightsmith.tensors.tensor import Array
from weightsmith.threads import MOST_THREADS

# Gives `length` bytes from `start` in a new array.
ReadAt = Callable[[int, int], Array]

# Small reads are served from blocks. Opening the file for each of many small tensors would take longer
# than all other work on them.
_SMALL_READ = 4 << 10
_BLOCK = 64 << 10


class SourceFile:
    """A file as it was when the checkpoint was opened.

    Reading fails once the file has changed, because the checkpoint's offsets would then mean nothing.
    """

    __slots__ = ("_absolute", "_blocks", "_identity", "_lock", "path", "size")

    def __init__(self, path: Path) -> None:
        if "\0" in str(path):
            raise Malformed("it names a file with a NUL character")
        self.path = path
        if ".." in path.parts:
            # abspath would drop the part before "..", which is wrong where that is a link.
            self._absolute = os.path.realpath(path)
        else:
            self._absolute = os.path.abspath(path)
        status = os.stat(self._absolute)
        self.size = status.st_size
        self._identity = (status.st_size, status.st_mtime_ns)
        self._blocks: dict[int, bytes] = {}
        self._lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        """A stream to pass to `read`, for several reads with one opening."""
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
        """Exactly `length` bytes from `start`, in a new array. `stream` comes from `open`."""
        if not 0 <= start <= self.size - length:
            raise refusal(self.path, f"it ends at byte {self.size:,}, before its data does (truncated)")
        data = read_array(stream, start, length)
        if data.size < length:
            raise refusal(self.path, "it was truncated while it was being read")
        return data

    def read_bytes(self, start: int, length: int) -> bytes:
        """Exactly `length` bytes from `start`. Small reads come from a cache of recent blocks."""
        if length > _SMALL_READ or not 0 <= start < self.size - length:
            with self.open() as stream:
                return self.read(stream, start, length).tobytes()
        number, at = divmod(start, _BLOCK)
        with self._lock:
            # Taking the block out and putting it back makes it the most recently used.
            block = self._blocks.pop(number, None) or self._read_block(number)
            self._blocks[number] = block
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
        """A range of the file, in arrays of `step` bytes."""
        if 0 < length <= min(step, _SMALL_READ):
            yield np.frombuffer(self.read_bytes(start, length), np.uint8)
            return
        with self.open() as stream:
            for at in range(start, start + length, step):
                yield self.read(stream, at, min(step, start + length - at))


class Blob(ABC):
    """The bytes of one storage, which any number of tensors view."""

    __slots__ = ("file", "size")

    def __init__(self, file: SourceFile, size: int) -> None:
        self.file = file
        self.size = size

    @property
    def checksum(self) -> int | None:
        """The checksum that the file records for these bytes, if there is one."""
        return None

    @abstractmethod
    def reader(self) -> AbstractContextManager[ReadAt]:
        """Random access to the bytes. Their checksum, if there is one, has been checked by then."""

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        """A range in arrays of `step` bytes. A wrong checksum is raised before the last one."""
        with self.reader() as read:
            for at in range(start, start + length, step):
                yield read(at, min(step, start + length - at))

    def read_bytes(self, start: int, length: int) -> bytes:
        """A range as one `bytes` object."""
        return b"".join(piece.data for piece in self.pieces(start, length, 1 << 20))


class FileBlob(Blob):
    """A range of a file, without a checksum."""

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
        # SourceFile.__init__ is not called, because there is no file at `path` to stat.
        self.path = path
        self.size = size
        self._reader = reader
        self._blocks = {}
        self._lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        with self._reader() as read:
            yield _InnerStream(read, self.size)

    def read(self, stream: io.RawIOBase, start: int, length: int) -> Array:
        if isinstance(stream, _InnerStream) and 0 <= start <= self.size - length:
            return stream.read_at(start, length)
        return super().read(stream, start, length)


class Scratch:
    """A nameless temporary file, made on first use and gone with its last user, even after a kill."""

    def __init__(self) -> None:
        self._stream: io.RawIOBase | None = None
        self._lock = threading.Lock()
        self.size = 0

    def append(self, data: Array) -> None:
        """Add an array's bytes at the end, which is at `size`."""
        import tempfile

        rest = data.reshape(-1).view(np.uint8)
        with self._lock:
            try:
                if self._stream is None:
                    self._stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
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


class _InnerStream(io.RawIOBase):
    """A file object over a function that reads at an offset."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        self.read_at = read_at
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start = self._position
        length = max(self._size - start, 0)
        if size >= 0:
            length = min(size, length)
        if not length:
            return b""
        self._position += length
        return self.read_at(start, length).tobytes()


def read_array(stream: io.RawIOBase, start: int, length: int) -> Array:
    """Read straight into a new array, which is shorter than `length` only at the end of the file."""
    data = np.empty(length, np.uint8)
    stream.seek(start)
    done = stream.readinto(data.data) or 0
    while done < length:
        more = stream.readinto(data[done:].data)
        if not more:
            return data[:done]
        done += more
    return data
