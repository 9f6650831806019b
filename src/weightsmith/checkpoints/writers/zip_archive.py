"""An uncompressed zip archive, written by several threads, with each member's data aligned for mmap.

zipfile writes one member at a time, and computes CRCs several times slower than zlib-ng.
"""

import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.tensors.batches import Pieces, map_bytes
from weightsmith.tensors.tensor import ArrayTensor, Tensor

ALIGNMENT = 64
# From these on, sizes, offsets and counts move to zip64's records.
ZIP64_BYTES = 0xFFFF_FFFF
ZIP64_MEMBERS = 0xFFFF

# The gaps are zeros: no flags, stored, at midnight; and in the directory no comment and no attributes.
_LOCAL = struct.Struct("<4sH6xH3I2H")
_CENTRAL = struct.Struct("<4s2H6xH3I2H10xI")
_PADDING = [struct.pack("<2sH", b"FB", length) + b"Z" * length for length in range(ALIGNMENT)]
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR64 = struct.Struct("<4sIQI")
_SEE_ZIP64 = 0xFFFF_FFFF
_PLAIN_VERSION, _ZIP64_VERSION = 20, 45
# 1980-01-01.
_DATE = 0x21


class _Member:
    __slots__ = ("crc", "name", "offset", "size", "start")

    def __init__(self, name: bytes, size: int, offset: int) -> None:
        self.name, self.size, self.offset, self.crc = name, size, offset, 0
        # Its data begins after the header, with zip64's sizes if needed, and a field of padding.
        end = offset + _LOCAL.size + len(name) + (24 if size >= ZIP64_BYTES else 4)
        self.start = end + -end % ALIGNMENT

    def local_header(self) -> bytes:
        name, size, extra = self.name, self.size, b""
        if size >= ZIP64_BYTES:
            size, extra = _SEE_ZIP64, _zip64_field([size, size])
        length = self.start - self.offset - _LOCAL.size - len(name)
        version = _ZIP64_VERSION if extra or self.offset >= ZIP64_BYTES else _PLAIN_VERSION
        header = _LOCAL.pack(b"PK\3\4", version, _DATE, self.crc, size, size, len(name), length)
        return header + name + extra + _PADDING[length - len(extra) - 4]

    def central_header(self) -> bytes:
        name, size, offset, extra, version = self.name, self.size, self.offset, b"", _PLAIN_VERSION
        if size >= ZIP64_BYTES or offset >= ZIP64_BYTES:
            extra = _zip64_field([value for value in (size, size, offset) if value >= ZIP64_BYTES])
            size, offset, version = _short(size), _short(offset), _ZIP64_VERSION
        fields = _ZIP64_VERSION, version, _DATE, self.crc, size, size, len(name), len(extra), offset
        return _CENTRAL.pack(b"PK\1\2", *fields) + name + extra


def write_zip(path: Path, contents: Mapping[str, Tensor | bytes], threads: int | None = None) -> None:
    """Write the members, whose names are ASCII, in this order."""
    tensors = [
        ArrayTensor(np.frombuffer(each, np.uint8)) if isinstance(each, bytes) else each
        for each in contents.values()
    ]
    members, end = [], 0
    for name, tensor in zip(contents, tensors, strict=True):
        members.append(member := _Member(name.encode("ascii"), tensor.nbytes, end))
        end = member.start + member.size

    with PreallocatedFile(path) as file:

        def write_member(index: int, pieces: Pieces) -> None:
            member = members[index]
            offset = member.start
            for piece in pieces:
                member.crc = crc32(piece, member.crc)
                if len(piece) == member.size:
                    return file.write(member.offset, member.local_header() + piece)
                file.write(offset, piece)
                offset += len(piece)
            # The header holds the CRC, so it is written last.
            return file.write(member.offset, member.local_header())

        map_bytes(write_member, tensors, threads)
        directory = b"".join(map(_Member.central_header, members))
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
