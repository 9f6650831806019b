"""Writing a GGUF file's bytes.

The file is streamed by a writer of our own, since the gguf package's takes only whole tensors, one at a time.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.tensors import FLOAT_TYPES
from weightsmith.progress import counted_map
from weightsmith.tensors.batches import tensor_bytes
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array, Tensor

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))
# The code with which `struct` packs each type of metadata value, apart from strings.
_STRUCT_CODES = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT32: "I",
}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    quantized: Mapping[str, str],
    threads: int | None,
) -> None:
    """Write a GGUF file. `quantized` has the type, such as q8_0, of each tensor to quantize on the way."""
    types = {}
    for name, tensor in tensors.items():
        type_name = quantized.get(name, FLOAT_TYPES[tensor.dtype.name])
        types[name] = GGMLQuantizationType[type_name.upper()]
    header, starts = _header(metadata, tensors, types)

    with PreallocatedFile(path) as file:

        def write_tensor(name: str) -> None:
            tensor = tensors[name]
            pieces = _quantize(name, tensor, types[name]) if name in quantized else tensor_bytes(tensor)
            offset = len(header) + starts[name]
            for piece in pieces:
                file.write(offset, piece)
                offset += len(piece)
            file.write(offset, bytes(-offset % _ALIGNMENT))

        file.write(0, header)
        largest_first = sorted(tensors, key=lambda name: -tensors[name].size)
        counted_map(write_tensor, largest_first, [tensors[name].size for name in largest_first], threads)


def _header(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], types: Mapping[str, GGMLQuantizationType]
) -> tuple[bytes, dict[str, int]]:
    """All the bytes before the tensors' data, and where each tensor starts after them."""
    parts = [struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(tensors), len(metadata))]
    parts += [_encode_text(key) + _encode_value(value) for key, value in metadata.items()]
    starts = {}
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        parts.append(_encode_text(name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), types[name], offset))
        starts[name] = offset
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
        offset += tensor.size // block_size * block_bytes
        offset += -offset % _ALIGNMENT
    header = b"".join(parts)
    return header + bytes(-len(header) % _ALIGNMENT), starts


def _quantize(name: str, tensor: Tensor, type_: GGMLQuantizationType) -> Iterator[memoryview]:
    for chunk in tensor.chunks():
        numbers = values(chunk, tensor.dtype).astype(np.float32, copy=False)
        if not np.isfinite(numbers).all():
            raise WeightsmithError(f"'{name}' holds NaN or infinities, which can't be quantized")
        if type_ == GGMLQuantizationType.Q8_0:
            yield quantize_q8_0(numbers).data
        else:
            # Blocks are quantized independently, so a chunk can be treated as one row.
            yield gguf.quantize(numbers.reshape(1, -1), type_).reshape(-1).data


def quantize_q8_0(numbers: Array) -> Array:
    """The bytes that the gguf package makes of finite float32 values, in a fraction of its time."""
    blocks = numbers.reshape(-1, 32)
    # NumPy is slow along a short axis, so the largest of each block is found by halving the whole array.
    largest = np.abs(numbers)
    while largest.size > len(blocks):
        largest = np.maximum(largest[::2], largest[1::2])
    scales = largest / 127
    with np.errstate(divide="ignore", over="ignore"):
        inverses = 1 / scales
    inverses[np.isinf(inverses)] = 0
    scaled = blocks * inverses[:, None]
    # The cast below truncates. Together they round halves away from zero, as C's roundf does.
    scaled += np.copysign(_UNDER_HALF, scaled)
    packed = np.empty(len(blocks), _Q8_0_BLOCK)
    packed["scale"] = scales
    packed["values"] = scaled.astype(np.int8)
    return packed.view(np.uint8)


def _encode_text(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def _encode_value(value: Any) -> bytes:
    """A metadata value, after its type. llama.cpp wants one integer unsigned, and a list of them signed."""
    if not isinstance(value, list):
        type_ = _value_type(value, integer=GGUFValueType.UINT32)
        return struct.pack("<I", type_) + _encode_items([value], type_)
    type_ = GGUFValueType.STRING
    if value:
        type_ = _value_type(value[0], integer=GGUFValueType.INT32)
    return struct.pack("<IIQ", GGUFValueType.ARRAY, type_, len(value)) + _encode_items(value, type_)


def _value_type(item: Any, integer: GGUFValueType) -> GGUFValueType:
    types = {str: GGUFValueType.STRING, bool: GGUFValueType.BOOL, float: GGUFValueType.FLOAT32}
    return types.get(type(item), integer)


def _encode_items(items: list[Any], type_: GGUFValueType) -> bytes:
    if type_ == GGUFValueType.STRING:
        return b"".join(map(_encode_text, items))
    return struct.pack(f"<{len(items)}{_STRUCT_CODES[type_]}", *items)
