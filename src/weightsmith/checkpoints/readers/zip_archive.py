"""Zip archives whose members are read lazily, from any thread, with their CRCs checked."""

import itertools
import struct
import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from zlib_ng import zlib_ng

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob, ReadAt, Scratch, SourceFile
from weightsmith.checkpoints.limits import Malformed, PastLimit, refusal
from weightsmith.checkpoints.readers.zip_directory import UTF8_FLAG, Row, directory
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Array, rechunk

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORED, _DEFLATED = 0, 8
_STEP = 1 << 20
_LONGEST_NPY_HEADER = 256


class Archive:
    """A zip file's members by name, less the litter that macOS adds when it zips a folder."""

    def __init__(self, file: SourceFile, start: int = 0, size: int | None = None) -> None:
        """`start` and `size` place an archive that is only a part of its file."""
        self.file = file
        shared = _Shared(file)
        self.members: dict[str, Member] = {}
        for row in directory(file, start, file.size if size is None else size):
            name = row[0].replace("\\", "/")
            if name in self.members:
                raise Malformed(f"it has two members named {name!r}")
            if not name.endswith("/") and not name.startswith("__MACOSX/"):
                self.members[name] = (_StoredMember if row[2] == _STORED else _DeflatedMember)(shared, row)

    def description(self, name: str) -> bytes:
        """All of a member that describes the others, such as the pickle."""
        member = self.members[name]
        if member.size > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, f"bytes for {name.rpartition('/')[2]!r}")
        return member.read_bytes(0, member.size)


class _Shared:
    """What the members of one archive have in common."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.inflated = Scratch()
        # Held while a member is made ready for random access, so that this happens once.
        self.preparing = threading.Lock()


class Member(Blob):
    __slots__ = ("_crc", "_flags", "_header", "_name", "_packed_size", "_shared")

    def __init__(self, shared: _Shared, row: Row) -> None:
        self._name, self._flags, method, self._crc, self._packed_size, self.size, self._header = row
        self._shared, self.file = shared, shared.file
        if self._flags & 1 or method not in (_STORED, _DEFLATED):
            how = "encrypted" if self._flags & 1 else "compressed by a method other than deflate"
            raise WeightsmithError(f"{shared.file.path} is {how}. Unpack it, and zip it again plainly.")
        if not 0 <= self._header <= shared.file.size - self._packed_size:
            raise Malformed(f"its member {self._name!r} lies outside the file")
        stored = method == _STORED
        if self.size != self._packed_size if stored else self.size > self._packed_size * limits.INFLATION:
            raise Malformed(f"its member {self._name!r} has an impossible size")

    def head(self, length: int) -> bytes:
        """The first bytes, without reading on for the CRC's sake."""
        return b"".join(piece.data for piece in itertools.islice(self._whole(length), 1))

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        if length == self.size:
            return self._whole(step)
        # An array after its .npy header. The CRC can be checked on the way.
        if start + length == self.size and start <= _LONGEST_NPY_HEADER < length:
            return rechunk(self._tail(start), step)
        return super().pieces(start, length, step)

    def _tail(self, start: int) -> Iterator[Array]:
        pieces = self._whole(_STEP)
        yield next(pieces)[start:]
        yield from pieces

    @abstractmethod
    def _whole(self, step: int) -> Iterator[Array]: ...

    def _data_start(self) -> int:
        name = self._name.encode("utf-8" if self._name.isascii() or self._flags & UTF8_FLAG else "cp437")
        header = self.file.read_bytes(self._header, _LOCAL_HEADER.size + len(name))
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if signature != b"PK\x03\x04" or name_length != len(name) or not header.endswith(name):
            raise self._corrupt("is not where the directory says")
        return int(self._header + _LOCAL_HEADER.size + name_length + extra_length)

    def _check(self, crc: int) -> None:
        # torch writes 0 after set_crc32_options(False).
        if crc != self._crc and self._crc:
            raise self._corrupt("fails its CRC check")

    def _corrupt(self, how: str) -> WeightsmithError:
        return refusal(self.file.path, f"its member {self._name!r} is corrupt: it {how}")


class _StoredMember(Member):
    __slots__ = ("_verified",)

    def __init__(self, shared: _Shared, row: Row) -> None:
        super().__init__(shared, row)
        self._verified = False

    def read_bytes(self, start: int, length: int) -> bytes:
        if self._verified:
            return self.file.read_bytes(self._data_start() + start, length)
        if length != self.size:
            return super().read_bytes(start, length)
        data = self.file.read_bytes(self._data_start(), length)
        self._check(zlib_ng.crc32(data))
        return data

    def _whole(self, step: int) -> Iterator[Array]:
        crc, left = 0, self.size
        for piece in self.file.pieces(self._data_start(), left, step):
            crc, left = zlib_ng.crc32(piece.data, crc), left - piece.size
            if not left:
                self._check(crc)
                self._verified = True
            yield piece

    @contextmanager
    def reader(self) -> Iterator[ReadAt]:
        if not self._verified:
            with self._shared.preparing:
                for _ in () if self._verified else self._whole(_STEP):
                    pass
        file = self.file
        with file.open() as stream:
            start = self._data_start()
            yield lambda at, length: file.read(stream, start + at, length)


class _DeflatedMember(Member):
    __slots__ = ("_inflated_at",)

    def __init__(self, shared: _Shared, row: Row) -> None:
        super().__init__(shared, row)
        self._inflated_at: int | None = None

    def _whole(self, step: int) -> Iterator[Array]:
        file, crc = self.file, 0
        inflater = zlib_ng.decompressobj(-15)
        with file.open() as stream:
            position = self._data_start()
            end = position + self._packed_size
            for at in range(0, self.size, step):
                wanted, piece = min(step, self.size - at), b""
                while len(piece) < wanted:
                    packed = inflater.unconsumed_tail
                    if not packed:
                        packed = file.read(stream, position, min(step, end - position)).tobytes()
                        position += len(packed)
                    try:
                        more = inflater.decompress(packed, wanted - len(piece))
                    except zlib_ng.error:  # type: ignore[misc]  # Its stub has an instance.
                        raise self._corrupt("can't be decompressed") from None
                    if not more and (not packed or inflater.eof):
                        raise self._corrupt("ends early")
                    piece += more
                crc = zlib_ng.crc32(piece, crc)
                if at + step >= self.size:
                    self._check(crc)
                yield np.frombuffer(piece, np.uint8)

    @contextmanager
    def reader(self) -> Iterator[ReadAt]:
        # A deflate stream has no random access, and inflating it for each view would be quadratic.
        inflated = self._shared.inflated
        with self._shared.preparing:
            if self._inflated_at is None:
                end = inflated.size
                for piece in self._whole(_STEP):
                    inflated.append(piece)
                self._inflated_at = end
            start = self._inflated_at
        yield lambda at, length: inflated.read(start + at, length)
