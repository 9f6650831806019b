"""Zip archives whose members are read lazily, from any thread, with their CRCs checked."""

import io
import itertools
import struct
import threading
import zipfile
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

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_END_RECORD = 22 + 0xFFFF
_STEP = 1 << 20
_LONGEST_NPY_HEADER = 256


class Archive:
    """A zip file's members by name, less the litter that macOS adds when it zips a folder."""

    def __init__(self, file: SourceFile, start: int = 0, size: int | None = None) -> None:
        """`start` and `size` place an archive that is only a part of its file."""
        self.file = file
        with file.open() as stream:
            window = _Window(stream, start, file.size if size is None else size)
            try:
                with zipfile.ZipFile(window) as directory:
                    entries = directory.infolist()
            except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error):
                raise Malformed(
                    "it starts as a zip archive, but the directory at its end is missing or corrupt, "
                    "as in a truncated file"
                ) from None
            # zipfile doesn't compare, so a spoiled length can hide members from it.
            if window.declared_members() not in (len(entries) & 0xFFFF, 0xFFFF):
                raise Malformed("its zip directory is corrupt")
        shared = _Shared(file, start)
        self.members: dict[str, Member] = {}
        for entry in entries:
            name = entry.filename.replace("\\", "/")
            if name in self.members:
                raise Malformed(f"it has two members named {name!r}")
            if not name.endswith("/") and not name.startswith("__MACOSX/"):
                kind = _StoredMember if entry.compress_type == zipfile.ZIP_STORED else _DeflatedMember
                self.members[name] = kind(shared, entry)

    def description(self, name: str) -> bytes:
        """All of a member that describes the others, such as the pickle."""
        if self.members[name].size > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, f"bytes for {name.rpartition('/')[2]!r}")
        return self.members[name].read_bytes()


class _Window(io.RawIOBase):
    """What zipfile sees: a part of the file, of which it can't ask for too much."""

    def __init__(self, stream: io.RawIOBase, start: int, size: int) -> None:
        self._stream, self._start, self._size, self._position = stream, start, size, 0

    def declared_members(self) -> int:
        self.seek(max(self._size - _LONGEST_END_RECORD, 0))
        tail = self.read()
        record = tail.rfind(b"PK\x05\x06", 0, len(tail) - 18)
        return int.from_bytes(tail[record + 10 : record + 12], "little")

    def seek(self, offset: int, whence: int = 0, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if size > limits.DESCRIPTION_BYTES:
            raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of zip directory")
        self._stream.seek(self._start + self._position)
        data = self._stream.read(size) or b""
        # Counted here, before zipfile makes an object for each.
        if data.count(b"PK\x01\x02") > limits.TENSORS + 100:
            raise PastLimit(limits.TENSORS, "tensors")
        self._position += len(data)
        return data


class _Shared:
    """What the members of one archive have in common."""

    def __init__(self, file: SourceFile, start: int) -> None:
        self.file = file
        self.start = start
        self.inflated = Scratch()
        # Held while a member is made ready for random access, so that this happens once.
        self.preparing = threading.Lock()


class Member(Blob):
    __slots__ = ("_crc", "_header", "_name", "_packed_size", "_shared", "_utf8")

    def __init__(self, shared: _Shared, entry: zipfile.ZipInfo) -> None:
        super().__init__(shared.file, entry.file_size)
        self._shared = shared
        self._name = entry.orig_filename
        self._utf8 = bool(entry.flag_bits & 0x800)
        self._header = shared.start + entry.header_offset
        self._packed_size = entry.compress_size
        self._crc = entry.CRC
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "encrypted" if entry.flag_bits & 1 else "compressed by a method other than deflate"
            raise WeightsmithError(f"{shared.file.path} is {how}. Unpack it, and zip it again plainly.")
        if not 0 <= self._header <= shared.file.size - self._packed_size:
            raise Malformed(f"its member {self._name!r} lies outside the file")
        stored = entry.compress_type == zipfile.ZIP_STORED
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
        name = self._name.encode("utf-8" if self._utf8 else "cp437")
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

    def __init__(self, shared: _Shared, entry: zipfile.ZipInfo) -> None:
        super().__init__(shared, entry)
        self._verified = False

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

    def __init__(self, shared: _Shared, entry: zipfile.ZipInfo) -> None:
        super().__init__(shared, entry)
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
