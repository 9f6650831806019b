"""A GGUF file, streamed. The gguf package's writer takes only whole tensors, one after another."""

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
from weightsmith.tensors.batches import tensor_bytes
from weightsmith.tensors.parallel import parallel_map
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.values import values

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    quantized: Mapping[str, str],
    threads: int | None,
) -> None:
    """`quantized` has the type, such as q8_0, of each tensor that isn't written as it is."""
    parts = [struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(tensors), len(metadata))]
    parts += [_text(key) + _value(value) for key, value in metadata.items()]
    starts, types, end = {}, {}, 0
    for name, tensor in tensors.items():
        types[name] = GGMLQuantizationType[quantized.get(name, FLOAT_TYPES[tensor.dtype.name]).upper()]
        rank, (block, block_bytes) = len(tensor.shape), gguf.GGML_QUANT_SIZES[types[name]]
        parts += [_text(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], types[name], end)]
        starts[name] = end
        end += tensor.size // block * block_bytes
        end += -end % _ALIGNMENT
    header = b"".join(parts)
    header += bytes(-len(header) % _ALIGNMENT)

    with PreallocatedFile(path) as file:

        def write_tensor(name: str) -> None:
            offset, tensor = len(header) + starts[name], tensors[name]
            for piece in _blocks(name, tensor, types[name]) if name in quantized else tensor_bytes(tensor):
                file.write(offset, piece)
                offset += len(piece)
            file.write(offset, bytes(-offset % _ALIGNMENT))

        file.write(0, header)
        parallel_map(write_tensor, sorted(tensors, key=lambda name: -tensors[name].size), threads)


def _blocks(name: str, tensor: Tensor, type_: GGMLQuantizationType) -> Iterator[memoryview]:
    for chunk in tensor.chunks():
        numbers = values(chunk, tensor.dtype).astype(np.float32, copy=False)
        if not np.isfinite(numbers).all():
            raise WeightsmithError(f"'{name}' holds NaN or infinities, which can't be quantized")
        # Blocks are quantized independently, so a chunk can be treated as one row.
        yield gguf.quantize(numbers.reshape(1, -1), type_).reshape(-1).data


def _text(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def _value(value: Any) -> bytes:
    items = value if isinstance(value, list) else [value]
    # llama.cpp wants a single whole number unsigned, and a list of them signed.
    whole = (GGUFValueType.INT32, "i") if items is value else (GGUFValueType.UINT32, "I")
    others = {
        str: (GGUFValueType.STRING, ""),
        bool: (GGUFValueType.BOOL, "?"),
        float: (GGUFValueType.FLOAT32, "f"),
    }
    type_, code = others.get(type(items[0]), whole) if items else others[str]
    data = struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(_text, items))
    if items is value:
        return struct.pack("<IIQ", GGUFValueType.ARRAY, type_, len(items)) + data
    return struct.pack("<I", type_) + data
