"""Writing a model's tensors as llama.cpp wants them: under its names, in its row order and in its types.

The file is streamed by a writer of our own, since the gguf package's takes only whole tensors, one at a time.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from msgspec.structs import replace

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.checks.read_back import with_checksums
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.gguf.architecture import Architecture
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.tensors.batches import tensor_bytes
from weightsmith.tensors.digests import tensor_digests
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array, ArrayTensor, StreamTensor, Tensor, rechunk
from weightsmith.tensors.weights import Weights
from weightsmith.threads import parallel_map
from weightsmith.transforms.cast import CastReport, cast
from weightsmith.transforms.select import matching

EMBEDDINGS = "token_embd.weight"
HEAD = "output.weight"
# GGUF's name for each dtype that llama.cpp can run.
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# The code with which `struct` packs each type of metadata value, apart from strings.
_STRUCT_CODES = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT32: "I",
}


@dataclass(frozen=True)
class GgufTensors:
    """A model's tensors under llama.cpp's names."""

    # Cast, but not yet quantized.
    weights: Weights
    # The names of those that keep_dtype matches.
    kept: list[str]
    cast: CastReport


# Converting the tensors.


def convert_tensors(
    source: Weights, model: Architecture, options: ArtifactOptions, threads: int | None
) -> GgufTensors:
    """Rename, cast and reorder the source's tensors, lazily."""
    source_names = _source_names(source, model, threads)
    kept_sources = set(matching(source, options.keep_dtype, "keep_dtype"))
    matrices, report = _cast_matrices(source, source_names.values(), options, threads)
    tensors: dict[str, Tensor] = {}
    for name, source_name in source_names.items():
        # llama.cpp multiplies and adds vectors only in float32.
        tensor = matrices[source_name] if source_name in matrices else _as_float32(source[source_name])
        if tensor.dtype.name not in FLOAT_TYPES:
            raise WeightsmithError(
                f"'{source_name}' is {tensor.dtype}, which llama.cpp can't run. Set dtype."
            )
        if model.name == "llama" and re.search(r"\.attn_[qk]\.", name):
            tensor = interleaved(tensor, model.head_size)
        tensors[name] = tensor
    if model.rope_divisors:
        tensors["rope_freqs.weight"] = ArrayTensor(np.array(model.rope_divisors, np.float32))
    kept = [name for name, source_name in source_names.items() if source_name in kept_sources]
    return GgufTensors(with_checksums(Weights(tensors)), kept, report)


def interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """A query or key projection with its rows in the order that llama.cpp's Llama rotates them in.

    transformers rotates row i of a head with row i + head_size / 2, and llama.cpp rotates adjacent rows.
    """
    if tensor.shape[0] % head_size or head_size % 2:
        raise WeightsmithError(f"a projection of {tensor!r} has no heads of {head_size}. Check config.json.")
    width = tensor.size // tensor.shape[0]

    def heads() -> Iterator[Array]:
        for head in rechunk(tensor.chunks(), head_size * width):
            first, second = head.reshape(2, -1, width)
            yield np.hstack([first, second]).reshape(-1)

    return StreamTensor(tensor.dtype, tensor.shape, heads)


def _cast_matrices(
    source: Weights, names: Iterable[str], options: ArtifactOptions, threads: int | None
) -> tuple[Weights, CastReport]:
    matrices = {name: source[name] for name in names if len(source[name].shape) > 1}
    # `cast` refuses a pattern that matches nothing, and one may match only vectors.
    patterns = [glob for glob in options.keep_dtype if any(fnmatchcase(name, glob) for name in matrices)]
    return cast(Weights(matrices), replace(options, keep_dtype=tuple(patterns)), threads)


def _as_float32(tensor: Tensor) -> Tensor:
    def chunks() -> Iterator[Array]:
        for chunk in tensor.chunks():
            yield values(chunk, tensor.dtype).astype(np.float32)

    return StreamTensor(FLOAT32, tensor.shape, chunks)


def _source_names(source: Weights, model: Architecture, threads: int | None) -> dict[str, str]:
    """The source's name for each of llama.cpp's, in an order that doesn't depend on the source's."""
    names = _match_names(source, model)
    if model.is_tied and HEAD in names:
        # A checkpoint may hold a tied pair under the head's name only.
        names.setdefault(EMBEDDINGS, names[HEAD])
        # Without a head, llama.cpp uses the embeddings.
        if _are_equal(source[names[EMBEDDINGS]], source[names[HEAD]], threads):
            del names[HEAD]
    if EMBEDDINGS not in names or not (model.is_tied or HEAD in names):
        missing = "lm_head" if EMBEDDINGS in names else "embed_tokens"
        raise WeightsmithError(
            f"format gguf needs a causal language model, and the weights have no {missing}"
        )
    return {name: names[name] for name in sorted(names, key=_with_padded_numbers)}


def _match_names(source: Weights, model: Architecture) -> dict[str, str]:
    """Look up each of the source's names in the gguf package's table."""
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(architectures[model.name], model.layers)
    suffixes = (".weight", ".bias")
    names = {}
    unknown = []
    for source_name in source:
        if source_name.endswith("rotary_emb.inv_freq"):
            # Older checkpoints hold the rotary frequencies, which follow from the configuration.
            continue
        name = table.get_name(source_name, suffixes) or table.get_name(f"model.{source_name}", suffixes)
        if name and name not in names:
            names[name] = source_name
        else:
            unknown.append(source_name)
    if unknown:
        raise WeightsmithError(
            f"llama.cpp's {model.name} has no place for {listing(unknown)}. "
            "Format gguf needs a causal language model that fits its config.json."
        )
    return names


def _are_equal(embeddings: Tensor, head: Tensor, threads: int | None) -> bool:
    if embeddings is head:
        return True
    digests = tensor_digests(Weights({EMBEDDINGS: embeddings, HEAD: head}), threads)
    return len(set(digests.values())) == 1


def _with_padded_numbers(name: str) -> str:
    """A key that sorts `blk.2` before `blk.10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


# Writing the file.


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
        parallel_map(write_tensor, largest_first, threads)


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
        # Blocks are quantized independently, so a chunk can be treated as one row.
        yield gguf.quantize(numbers.reshape(1, -1), type_).reshape(-1).data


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
