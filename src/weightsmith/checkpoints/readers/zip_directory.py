"""The directory at the end of a zip archive.

zipfile takes several times the time and memory for each member, and torch makes one for each tensor.
"""

import struct
from collections.abc import Iterator

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.limits import Malformed, PastLimit

_END = struct.Struct("<4s6xHIIH")
_LOCATOR64 = struct.Struct("<4s16x")
_END64 = struct.Struct("<4s28x3Q")
_CENTRAL = struct.Struct("<4s4x2H4x3I3H8xI")
_FIELD = struct.Struct("<2H")
_LONGEST_COMMENT = 0xFFFF
_SEE_ZIP64 = 0xFFFF_FFFF
UTF8_FLAG = 0x800

# A member's name, flags, method, CRC, packed size and size, and where in the file its own header is.
Row = tuple[str, int, int, int, int, int, int]


def directory(file: SourceFile, start: int, size: int) -> Iterator[Row]:
    """The members of the archive that takes up this part of the file."""
    try:
        count, data, origin = _listing(file, start, start + size)
        at = 0
        while at < len(data):
            signature, flags, method, crc, packed, whole, name_size, extra_size, comment_size, header = (
                _CENTRAL.unpack_from(data, at)
            )
            if signature != b"PK\1\2":
                raise ValueError
            extra = at + _CENTRAL.size + name_size
            raw = data[extra - name_size : extra]
            if _SEE_ZIP64 in (whole, packed, header):
                whole, packed, header = _widened(data[extra : extra + extra_size], whole, packed, header)
            name = raw.decode() if flags & UTF8_FLAG or raw.isascii() else raw.decode("cp437")
            yield name, flags, method, crc, packed, whole, origin + header
            at, count = extra + extra_size + comment_size, count - 1
    except (ValueError, IndexError, struct.error):
        raise Malformed(
            "it starts as a zip archive, but the directory at its end is missing or corrupt, "
            "as in a truncated file"
        ) from None
    # A spoiled length can hide members. Writers without zip64 give only the last 16 bits of their number.
    if count & 0xFFFF:
        raise Malformed("its zip directory is corrupt")


def _listing(file: SourceFile, start: int, end: int) -> tuple[int, bytes, int]:
    """The declared number of members, the directory's bytes, and the place that its offsets count from."""
    tail_start = max(end - _END64.size - _LOCATOR64.size - _END.size - _LONGEST_COMMENT, start)
    tail = file.read_bytes(tail_start, end - tail_start)
    at = tail.rindex(b"PK\5\6", 0, len(tail) - _END.size + 4)
    _, count, length, offset, _ = _END.unpack_from(tail, at)
    record = at - _LOCATOR64.size - _END64.size
    if record >= 0 and tail.startswith(b"PK\6\7", at - _LOCATOR64.size):
        signature, count, length, offset = _END64.unpack_from(tail, record)
        if signature != b"PK\6\6":
            raise ValueError
        at = record
    if (first := tail_start + at - length) < start:
        raise ValueError
    if length > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of zip directory")
    data = file.read_bytes(first, length)
    # Counted here, before an object is made for each.
    found = data.count(b"PK\1\2")
    if found > limits.TENSORS + 100:
        raise PastLimit(limits.TENSORS, "tensors")
    return found if count == 0xFFFF else count, data, first - offset


def _widened(extra: bytes, *values: int) -> list[int]:
    """The values that don't fit in 32 bits follow each other in an extra field of the kind 1."""
    at = 0
    kind, length = _FIELD.unpack_from(extra)
    while kind != 1:
        at += _FIELD.size + length
        kind, length = _FIELD.unpack_from(extra, at)
    wide = list(struct.unpack_from(f"<{length // 8}Q", extra, at + _FIELD.size))
    return [wide.pop(0) if value == _SEE_ZIP64 else value for value in values]
