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

# The skipped fields are zeros: no flags, no compression, midnight, no comment and no attributes.
_LOCAL = struct.Struct("<4sH6xH3I2H")
_CENTRAL = struct.Struct("<4s2H6xH3I2H10xI")
_PADDING = [struct.pack("<2sH", b"FB", length) + b"Z" * length for length in range(ALIGNMENT)]
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR64 = struct.Struct("<4sIQI")
_SEE_ZIP64 = 0xFFFF_FFFF
_PLAIN_VERSION = 20
_ZIP64_VERSION = 45
# The bytes that start an extra field, and those of zip64's field in a local header.
_FIELD_HEADER_BYTES = 4
_ZIP64_SIZES_BYTES = _FIELD_HEADER_BYTES + 16
# 1980-01-01.
_DATE = 0x21


class _PlacedMember:
    """A member's place in the file: its local header is at `offset`, and its data at `start`."""

    __slots__ = ("crc", "name", "offset", "size", "start")

    def __init__(self, name: bytes, size: int, offset: int) -> None:
        self.name = name
        self.size = size
        self.offset = offset
        self.crc = 0
        # The data begins after the header, with zip64's sizes if needed, and a field of padding.
        end = offset + _LOCAL.size + len(name) + _FIELD_HEADER_BYTES
        if size >= ZIP64_BYTES:
            end += _ZIP64_SIZES_BYTES
        self.start = end + -end % ALIGNMENT

    def local_header(self) -> bytes:
        name = self.name
        size = self.size
        zip64 = b""
        version = _PLAIN_VERSION
        if size >= ZIP64_BYTES or self.offset >= ZIP64_BYTES:
            version = _ZIP64_VERSION
        if size >= ZIP64_BYTES:
            zip64 = _zip64_field([size, size])
            size = _SEE_ZIP64
        extra_length = self.start - self.offset - _LOCAL.size - len(name)
        header = _LOCAL.pack(b"PK\3\4", version, _DATE, self.crc, size, size, len(name), extra_length)
        return header + name + zip64 + _PADDING[extra_length - len(zip64) - _FIELD_HEADER_BYTES]

    def central_header(self) -> bytes:
        size = self.size
        offset = self.offset
        zip64 = b""
        version = _PLAIN_VERSION
        if size >= ZIP64_BYTES or offset >= ZIP64_BYTES:
            zip64 = _zip64_field([value for value in (size, size, offset) if value >= ZIP64_BYTES])
            size = _in_32_bits(size)
            offset = _in_32_bits(offset)
            version = _ZIP64_VERSION
        fields = _ZIP64_VERSION, version, _DATE, self.crc, size, size, len(self.name), len(zip64), offset
        return _CENTRAL.pack(b"PK\1\2", *fields) + self.name + zip64


def write_zip(path: Path, contents: Mapping[str, Tensor | bytes], threads: int | None = None) -> None:
    """Write the members, whose names are ASCII, in this order."""
    tensors = []
    members = []
    end = 0
    for name, content in contents.items():
        if isinstance(content, bytes):
            content = ArrayTensor(np.frombuffer(content, np.uint8))
        member = _PlacedMember(name.encode("ascii"), content.nbytes, end)
        tensors.append(content)
        members.append(member)
        end = member.start + member.size

    with PreallocatedFile(path) as file:

        def write_member(index: int, pieces: Pieces) -> None:
            member = members[index]
            offset = member.start
            for piece in pieces:
                member.crc = crc32(piece, member.crc)
                if len(piece) == member.size:
                    # The member is in one piece, so one write does for it and its header.
                    file.write(member.offset, member.local_header() + piece)
                    return
                file.write(offset, piece)
                offset += len(piece)
            # The header holds the CRC, so it is written last.
            file.write(member.offset, member.local_header())

        map_bytes(write_member, tensors, threads)
        directory = b"".join(map(_PlacedMember.central_header, members))
        file.write(end, directory + _end_records(len(members), end, len(directory)))


def _end_records(count: int, start: int, size: int) -> bytes:
    """What follows a directory of `count` members that takes `size` bytes from `start`."""
    records = b""
    if count >= ZIP64_MEMBERS or start + size >= ZIP64_BYTES:
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        records = _END64.pack(b"PK\6\6", _END64.size - 12, *versions, 0, 0, count, count, size, start)
        records += _LOCATOR64.pack(b"PK\6\7", 0, start + size, 1)
    count = min(count, 0xFFFF)
    return records + _END.pack(b"PK\5\6", 0, 0, count, count, _in_32_bits(size), _in_32_bits(start), 0)


def _in_32_bits(value: int) -> int:
    """The value, or the marker that sends readers to zip64's records for it."""
    if value >= ZIP64_BYTES:
        return _SEE_ZIP64
    return value


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values)
