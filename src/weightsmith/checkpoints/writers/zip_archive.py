"""An uncompressed zip archive, written by several threads, with each member's data aligned for mmap.

zipfile writes one member at a time, and computes CRCs several times slower than zlib-ng.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from weightsmith.checkpoints.writers.file import PreallocatedFile, tensor_bytes
from weightsmith.tensors.parallel import parallel_map, threads_for
from weightsmith.tensors.tensor import Tensor

ALIGNMENT = 64
# From these on, sizes, offsets and counts move to zip64's records.
ZIP64_BYTES = 0xFFFF_FFFF
ZIP64_MEMBERS = 0xFFFF

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR64 = struct.Struct("<4sIQI")
_SEE_ZIP64 = 0xFFFF_FFFF
_PLAIN_VERSION, _ZIP64_VERSION = 20, 45
# No flags, stored, at midnight on 1980-01-01.
_FLAGS_METHOD_TIME_DATE = (0, 0, 0, 0x21)


@dataclass(slots=True)
class _Member:
    name: bytes
    content: Tensor | bytes
    size: int
    offset: int
    crc: int = 0

    def start(self) -> int:
        """Where its data begins: after the header, with zip64's sizes if needed, and a field of padding."""
        end = self.offset + _LOCAL.size + len(self.name) + (24 if self.size >= ZIP64_BYTES else 4)
        return end + -end % ALIGNMENT

    def local_header(self, start: int) -> bytes:
        extra = _zip64_field([self.size, self.size]) if self.size >= ZIP64_BYTES else b""
        padding = start - (self.offset + _LOCAL.size + len(self.name) + len(extra) + 4)
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        return _LOCAL.pack(b"PK\3\4", *self._shared_fields(extra)) + self.name + extra

    def central_header(self) -> bytes:
        large = [value for value in (self.size, self.size, self.offset) if value >= ZIP64_BYTES]
        extra = _zip64_field(large) if large else b""
        fields = (_ZIP64_VERSION, *self._shared_fields(extra), 0, 0, 0, 0, _short(self.offset))
        return _CENTRAL.pack(b"PK\1\2", *fields) + self.name + extra

    def _shared_fields(self, extra: bytes) -> tuple[int, ...]:
        version = _ZIP64_VERSION if max(self.size, self.offset) >= ZIP64_BYTES else _PLAIN_VERSION
        size = _short(self.size)
        return (version, *_FLAGS_METHOD_TIME_DATE, self.crc, size, size, len(self.name), len(extra))


def write_zip(path: Path, contents: Mapping[str, Tensor | bytes], threads: int | None = None) -> None:
    """Write the members, whose names are ASCII, in this order."""
    members, end = [], 0
    for name, content in contents.items():
        size = len(content) if isinstance(content, bytes) else content.nbytes
        members.append(_Member(name.encode("ascii"), content, size, end))
        end = members[-1].start() + size

    with PreallocatedFile(path) as file:

        def write_member(member: _Member) -> None:
            content, start = member.content, member.start()
            offset = start
            for piece in [content] if isinstance(content, bytes) else tensor_bytes(content):
                member.crc = crc32(piece, member.crc)
                # The header holds the CRC. Written before the last piece, it saves a small member a seek.
                if offset + len(piece) == start + member.size:
                    file.write(member.offset, member.local_header(start))
                file.write(offset, piece)
                offset += len(piece)
            if not member.size:
                file.write(member.offset, member.local_header(start))

        parallel_map(write_member, members, threads_for([member.size for member in members], threads))
        directory = b"".join(member.central_header() for member in members)
        file.write(end, directory + _end_records(len(members), end, len(directory)))


def _end_records(count: int, start: int, size: int) -> bytes:
    records = b""
    if count >= ZIP64_MEMBERS or start + size >= ZIP64_BYTES:
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        records = _END64.pack(b"PK\6\6", _END64.size - 12, *versions, 0, 0, count, count, size, start)
        records += _LOCATOR64.pack(b"PK\6\7", 0, start + size, 1)
    count = min(count, 0xFFFF)
    return records + _END.pack(b"PK\5\6", 0, 0, count, count, _short(size), _short(start), 0)


def _short(value: int) -> int:
    return value if value < ZIP64_BYTES else _SEE_ZIP64


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values)
