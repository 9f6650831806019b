"""Zip archives whose members are read lazily, from any thread, with their CRCs checked.

The directory is parsed here because zipfile takes several times the time and memory for each member, and
torch makes a member for each tensor.
"""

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
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Array, rechunk

# The zip format's records, without the fields that aren't needed. At the end of the file are the end record
# and, before it, zip64's locator and end record. The directory has a central header for each member, with
# any extra fields, and a local header precedes the member's data.
_END = struct.Struct("<4s6xHIIH")
_LOCATOR64 = struct.Struct("<4s16x")
_END64 = struct.Struct("<4s28x3Q")
_CENTRAL = struct.Struct("<4s4x2H4x3I3H8xI")
_FIELD = struct.Struct("<2H")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_COMMENT = 0xFFFF
# In a 32-bit field, this says that the value is in a zip64 record.
_SEE_ZIP64 = 0xFFFF_FFFF
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
# The compression methods that are read.
_STORED = 0
_DEFLATED = 8
_STEP = 1 << 20
_LONGEST_NPY_HEADER = 256

# A member's name, flags, method, CRC, packed size and size, and where in the file its local header is.
# A named tuple would be slower to make.
_Row = tuple[str, int, int, int, int, int, int]


class Archive:
    """A zip file's members by name, without folders and the __MACOSX files that macOS adds."""

    def __init__(self, file: SourceFile, start: int = 0, size: int | None = None) -> None:
        """`start` and `size` place an archive that is only a part of its file."""
        self.file = file
        shared = _ArchiveState(file)
        self.members: dict[str, ZipMember] = {}
        if size is None:
            size = file.size
        for row in _read_directory(file, start, size):
            name = row[0].replace("\\", "/")
            if name in self.members:
                raise Malformed(f"it has two members named {name!r}")
            if name.endswith("/") or name.startswith("__MACOSX/"):
                continue
            method = row[2]
            if method == _STORED:
                self.members[name] = _StoredMember(shared, row)
            else:
                self.members[name] = _DeflatedMember(shared, row)

    def description(self, name: str) -> bytes:
        """Read a whole member that describes the others, such as the pickle, within the limit for those."""
        member = self.members[name]
        if member.size > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, f"bytes for {name.rpartition('/')[2]!r}")
        return member.read_bytes(0, member.size)


class _ArchiveState:
    """What the members of one archive have in common."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.inflated = Scratch()
        # Held while a member is made ready for random access, so that this happens once.
        self.preparing = threading.Lock()


class ZipMember(Blob):
    """One file in a zip archive. Its local header is not read until its data is."""

    __slots__ = ("_crc", "_flags", "_header", "_name", "_packed_size", "_shared")

    def __init__(self, shared: _ArchiveState, row: _Row) -> None:
        self._name, self._flags, method, self._crc, self._packed_size, self.size, self._header = row
        self._shared = shared
        self.file = shared.file
        if self._flags & _ENCRYPTED_FLAG:
            raise self._unsupported("encrypted")
        if method == _STORED:
            is_possible_size = self.size == self._packed_size
        elif method == _DEFLATED:
            is_possible_size = self.size <= self._packed_size * limits.INFLATION
        else:
            raise self._unsupported("compressed by a method other than deflate")
        if not 0 <= self._header <= shared.file.size - self._packed_size:
            raise Malformed(f"its member {self._name!r} lies outside the file")
        if not is_possible_size:
            raise Malformed(f"its member {self._name!r} has an impossible size")

    @property
    def checksum(self) -> int | None:
        return self._crc or None

    def head(self, length: int) -> bytes:
        """The first bytes, without reading on for the CRC's sake."""
        return b"".join(piece.data for piece in itertools.islice(self._stream_all(length), 1))

    def pieces(self, start: int, length: int, step: int) -> Iterator[Array]:
        if length == self.size:
            return self._stream_all(step)
        # This is an array after its .npy header, so the CRC can be checked while it streams.
        if start + length == self.size and start <= _LONGEST_NPY_HEADER < length:
            return rechunk(self._tail(start), step)
        return super().pieces(start, length, step)

    def _tail(self, start: int) -> Iterator[Array]:
        pieces = self._stream_all(_STEP)
        yield next(pieces)[start:]
        yield from pieces

    @abstractmethod
    def _stream_all(self, step: int) -> Iterator[Array]:
        """All the member's bytes, in arrays of `step`. A wrong CRC is raised before the last one."""

    def _data_start(self) -> int:
        """Where in the file the data starts, after a local header that must agree with the directory."""
        encoding = "utf-8" if self._name.isascii() or self._flags & _UTF8_FLAG else "cp437"
        name = self._name.encode(encoding)
        header = self.file.read_bytes(self._header, _LOCAL_HEADER.size + len(name))
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if signature != b"PK\x03\x04" or name_length != len(name) or not header.endswith(name):
            raise self._corrupt("is not where the directory says")
        return int(self._header + _LOCAL_HEADER.size + name_length + extra_length)

    def _check(self, crc: int) -> None:
        # torch writes 0 after set_crc32_options(False).
        if crc != self._crc and self._crc:
            raise self._corrupt("fails its CRC check")

    def _unsupported(self, how: str) -> WeightsmithError:
        return WeightsmithError(f"{self.file.path} is {how}. Unpack it, and zip it again plainly.")

    def _corrupt(self, how: str) -> WeightsmithError:
        return refusal(self.file.path, f"its member {self._name!r} is corrupt: it {how}")


class _StoredMember(ZipMember):
    """A member that is not compressed. Once its CRC has been checked, any part of it is read directly."""

    __slots__ = ("_verified",)

    def __init__(self, shared: _ArchiveState, row: _Row) -> None:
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

    def _stream_all(self, step: int) -> Iterator[Array]:
        crc = 0
        left = self.size
        for piece in self.file.pieces(self._data_start(), left, step):
            crc = zlib_ng.crc32(piece.data, crc)
            left -= piece.size
            if not left:
                self._check(crc)
                self._verified = True
            yield piece

    @contextmanager
    def reader(self) -> Iterator[ReadAt]:
        if not self._verified:
            self._verify()
        file = self.file
        with file.open() as stream:
            start = self._data_start()
            yield lambda at, length: file.read(stream, start + at, length)

    def _verify(self) -> None:
        with self._shared.preparing:
            # Another thread may have done it while this one waited.
            if self._verified:
                return
            for _ in self._stream_all(_STEP):
                pass


class _DeflatedMember(ZipMember):
    """A compressed member. For random access it is inflated once, into the archive's temporary file."""

    __slots__ = ("_inflated_at",)

    def __init__(self, shared: _ArchiveState, row: _Row) -> None:
        super().__init__(shared, row)
        self._inflated_at: int | None = None

    def _stream_all(self, step: int) -> Iterator[Array]:
        file = self.file
        crc = 0
        # Negative window bits mean a raw stream, without zlib's header.
        inflater = zlib_ng.decompressobj(-15)
        with file.open() as stream:
            position = self._data_start()
            end = position + self._packed_size
            for at in range(0, self.size, step):
                wanted = min(step, self.size - at)
                piece = b""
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
                for piece in self._stream_all(_STEP):
                    inflated.append(piece)
                self._inflated_at = end
            start = self._inflated_at
        yield lambda at, length: inflated.read(start + at, length)


def _read_directory(file: SourceFile, start: int, size: int) -> Iterator[_Row]:
    """The members of the archive that takes up this part of the file."""
    try:
        count, data = _find_directory(file, start, start + size)
        at = 0
        while at < len(data):
            signature, flags, method, crc, packed, unpacked, name_size, extra_size, comment_size, header = (
                _CENTRAL.unpack_from(data, at)
            )
            if signature != b"PK\1\2":
                raise ValueError
            extra_start = at + _CENTRAL.size + name_size
            raw_name = data[extra_start - name_size : extra_start]
            if _SEE_ZIP64 in (unpacked, packed, header):
                extra = data[extra_start : extra_start + extra_size]
                unpacked, packed, header = _zip64_values(extra, unpacked, packed, header)
            encoding = "utf-8" if flags & _UTF8_FLAG or raw_name.isascii() else "cp437"
            yield raw_name.decode(encoding), flags, method, crc, packed, unpacked, start + header
            at = extra_start + extra_size + comment_size
            count -= 1
    except (ValueError, IndexError, struct.error):
        raise Malformed(
            "it starts as a zip archive, but the directory at its end is missing or corrupt, "
            "as in a truncated file"
        ) from None
    # A corrupt length can hide members. Writers without zip64 give only the last 16 bits of their number.
    if count & 0xFFFF:
        raise Malformed("its zip directory is corrupt")


def _find_directory(file: SourceFile, start: int, end: int) -> tuple[int, bytes]:
    """The declared number of members, and the directory's bytes."""
    tail_start = max(end - _END64.size - _LOCATOR64.size - _END.size - _LONGEST_COMMENT, start)
    tail = file.read_bytes(tail_start, end - tail_start)
    at = tail.rindex(b"PK\5\6", 0, len(tail) - _END.size + 4)
    _, count, length, offset, comment_length = _END.unpack_from(tail, at)
    if at + _END.size + comment_length > len(tail):
        raise ValueError
    record = at - _LOCATOR64.size - _END64.size
    if record >= 0 and tail.startswith(b"PK\6\7", at - _LOCATOR64.size):
        signature, count, length, offset = _END64.unpack_from(tail, record)
        if signature != b"PK\6\6":
            raise ValueError
        at = record
    first = tail_start + at - length
    # In a truncated file, the last directory may be that of a stored member which is an archive itself.
    # Its offsets count from that member's start.
    if first != start + offset:
        raise ValueError
    if length > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of zip directory")
    data = file.read_bytes(first, length)
    # The members are counted here, before an object is made for each.
    signatures = data.count(b"PK\1\2")
    if signatures > limits.TENSORS + 100:
        raise PastLimit(limits.TENSORS, "tensors")
    if count == 0xFFFF:
        # The field is full, so the real number may be larger.
        count = signatures
    return count, data


def _zip64_values(extra: bytes, *values: int) -> list[int]:
    """Replace each value that didn't fit in 32 bits. Those follow each other in an extra field of kind 1."""
    at = 0
    kind, length = _FIELD.unpack_from(extra)
    while kind != 1:
        at += _FIELD.size + length
        kind, length = _FIELD.unpack_from(extra, at)
    wide = list(struct.unpack_from(f"<{length // 8}Q", extra, at + _FIELD.size))
    result = []
    for value in values:
        if value == _SEE_ZIP64:
            value = wide.pop(0)
        result.append(value)
    return result
