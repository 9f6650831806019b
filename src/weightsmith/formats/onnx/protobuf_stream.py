"""Replaces the weights' bytes in a serialized model. protobuf itself would copy them all to do that."""

from collections.abc import Callable, Iterator, Sized

from google.protobuf.message import DecodeError

# The field numbers that lead to a weight: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_WAY = (7, 5, 9)
_VARINT, _COUNTED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

# Given the initializer's index and where its bytes lie, it gives what stands in their place.
Replace = Callable[[int, slice], Sized]


def with_weights_replaced(data: memoryview, replace: Replace) -> list[Sized]:
    """The pieces of the changed model: bytes, and what `replace` gave."""
    index = -1

    def inside(start: int, end: int, depth: int) -> list[Sized]:
        nonlocal index
        pieces: list[Sized] = []
        for header, content in _counted_fields(data, start, end, _WAY[depth]):
            index += depth == 1
            is_weight = depth == len(_WAY) - 1
            new = [replace(index, content)] if is_weight else inside(content.start, content.stop, depth + 1)
            tag = _varint(_WAY[depth] << 3 | _COUNTED)
            pieces += [bytes(data[start:header]) + tag + _varint(sum(map(len, new))), *new]
            start = content.stop
        return [*pieces, bytes(data[start:end])]

    return inside(0, len(data), 0)


def _counted_fields(data: memoryview, at: int, end: int, number: int) -> Iterator[tuple[int, slice]]:
    """Where each field of this number starts, and where its content lies."""
    while at < end:
        header = at
        tag, at = _read_varint(data, at, end)
        if tag & 7 == _VARINT:
            length, at = 0, _read_varint(data, at, end)[1]
        elif tag & 7 == _COUNTED:
            length, at = _read_varint(data, at, end)
        else:
            length = _FIXED_SIZES.get(tag & 7, end)
        if at + length > end:
            raise DecodeError("a field reaches past the end of its message")
        if tag == number << 3 | _COUNTED:
            yield header, slice(at, at + length)
        at += length


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for at in range(start, min(end, start + 10)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise DecodeError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
