"""Replacing the weights' bytes in a serialized model. protobuf itself would copy them all to do that.

In protobuf's wire format a message is a run of fields. Each starts with a tag, which is a varint that holds
the field's number and its wire type. A nested message or a run of bytes then has its length and its content.
"""

from collections.abc import Callable, Iterator, Sized
from itertools import count

from google.protobuf.message import DecodeError

# The field numbers that lead to a weight.
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER = 5
_TENSOR_RAW_DATA = 9
# The wire types: two of varying length, and the others with their sizes.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10

# Given an initializer's index and where its bytes lie, it returns what stands in their place.
ReplaceWeight = Callable[[int, slice], Sized]


def with_weights_replaced(data: memoryview, replace: ReplaceWeight) -> list[Sized]:
    """The changed model in pieces: bytes, and what `replace` returned for the main graph's initializers."""
    indices = count()

    def rewrite_tensor(tensor: slice) -> list[Sized]:
        index = next(indices)
        return _rewrite_fields(data, tensor, _TENSOR_RAW_DATA, lambda raw_data: [replace(index, raw_data)])

    def rewrite_graph(graph: slice) -> list[Sized]:
        return _rewrite_fields(data, graph, _GRAPH_INITIALIZER, rewrite_tensor)

    return _rewrite_fields(data, slice(0, len(data)), _MODEL_GRAPH, rewrite_graph)


def _rewrite_fields(
    data: memoryview, message: slice, number: int, rewrite: Callable[[slice], list[Sized]]
) -> list[Sized]:
    """A message in pieces, in which each field of this number has the content that `rewrite` returns."""
    tag = number << 3 | _LENGTH_DELIMITED
    pieces: list[Sized] = []
    position = message.start
    for field_start, content in _find_fields(data, message, tag):
        new_content = rewrite(content)
        header = _encode_varint(tag) + _encode_varint(sum(map(len, new_content)))
        pieces.append(bytes(data[position:field_start]) + header)
        pieces += new_content
        position = content.stop
    pieces.append(bytes(data[position : message.stop]))
    return pieces


def _find_fields(data: memoryview, message: slice, wanted_tag: int) -> Iterator[tuple[int, slice]]:
    """Where each field with this tag starts, and where its content lies."""
    position = message.start
    end = message.stop
    while position < end:
        field_start = position
        tag, position = _read_varint(data, position, end)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, position = _read_varint(data, position, end)
            continue
        if wire_type == _LENGTH_DELIMITED:
            length, position = _read_varint(data, position, end)
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise DecodeError("a field has an unknown wire type")
        if position + length > end:
            raise DecodeError("a field reaches past the end of its message")
        if tag == wanted_tag:
            yield field_start, slice(position, position + length)
        position += length


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """The number at `start`, and the position after it. Each byte holds seven bits, the lowest first."""
    value = 0
    for position in range(start, min(end, start + _LONGEST_VARINT)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise DecodeError("a number has no end")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
