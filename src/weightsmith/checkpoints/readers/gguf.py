"""GGUF files. The gguf package's own reader trusts every count in a file, so the header is parsed here."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.tensors.dtypes import DTYPES, FLOAT32
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor

MAGIC = b"GGUF"

# These few codes are repeated from the gguf package, so that only quantized files need it.
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PLAIN = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip


@dataclass(frozen=True)
class Stored:
    # A quantized tensor gives the float32 values that its blocks stand for.
    tensor: Tensor
    # A dtype's name, or a quantized type's such as q4_k.
    type: str
    data: FileBlob


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    stored: dict[str, Stored]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each.tensor for name, each in self.stored.items()}


def read_gguf(file: SourceFile) -> Checkpoint:
    parsed = parse_gguf(file)
    if parsed.metadata.get("split.count", 1) not in (0, 1):
        raise WeightsmithError(
            f"{file.path} is one part of a split GGUF model. Join the parts with: llama-gguf-split --merge"
        )
    return Checkpoint(file.path, "gguf", (file.path,), parsed.tensors)


def parse_gguf(file: SourceFile) -> GgufFile:
    header = _Header(file)
    if header.take(4) != MAGIC:
        raise Malformed("it doesn't start as a GGUF file does")
    if (version := header.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise WeightsmithError(
            f"{file.path} is a GGUF file {found}. Little-endian versions 2 and 3 are read."
        )
    tensor_count, key_count = header.numbers("Q", 2)
    if tensor_count > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    header.spend(key_count)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = header.name(metadata)
        metadata[key] = header.values(header.number("I"), 1)[0]
    entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name, rank = header.name(entries), header.number("I")
        if rank > limits.DIMENSIONS:
            raise PastLimit(limits.DIMENSIONS, "dimensions")
        entries[name] = checked_shape(header.numbers("Q", rank)[::-1]), header.number("I"), header.number("Q")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise Malformed("its general.alignment is not a power of two")
    start = header.position + -header.position % alignment
    stored = {
        name: _stored(file, name, shape, code, start + offset)
        for name, (shape, code, offset) in entries.items()
    }
    _require_apart(stored, file.size)
    return GgufFile(metadata, stored)


class _Header:
    def __init__(self, file: SourceFile) -> None:
        self._file, self._data, self._values = file, b"", 0
        self.position = 0

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            if self.position > self._file.size:
                raise Malformed("it ends inside its GGUF header (truncated)")
            if self.position > limits.DESCRIPTION_BYTES:
                raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of GGUF header")
            end = min(2 * self.position + (1 << 16), self._file.size, limits.DESCRIPTION_BYTES)
            self._data += self._file.read_bytes(len(self._data), end - len(self._data))
        return self._data[start : self.position]

    def spend(self, values: int) -> None:
        self._values += values
        if self._values > limits.VALUES:
            raise PastLimit(limits.VALUES, "values in a GGUF header")

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}"))))

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="backslashreplace")

    def name(self, taken: dict[str, Any]) -> str:
        if len(name := self.text()) > limits.NAME_LENGTH:
            raise PastLimit(limits.NAME_LENGTH, "characters in a name")
        if name in taken:
            raise Malformed(f"its header has {name!r} twice")
        return name

    def values(self, code: int, count: int, depth: int = 0) -> list[Any]:
        self.spend(count)
        if code in _NUMBERS:
            return self.numbers(_NUMBERS[code], count)
        if code == _STRING:
            return [self.text() for _ in range(count)]
        if code != _ARRAY:
            raise Malformed(f"its header has a value of the unknown type {code}")
        if depth >= limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        return [self.values(self.number("I"), self.number("Q"), depth + 1) for _ in range(count)]


def _stored(file: SourceFile, name: str, shape: tuple[int, ...], code: int, start: int) -> Stored:
    if code in _PLAIN:
        dtype = DTYPES[_PLAIN[code]]
        data = FileBlob(file, start, math.prod(shape) * dtype.itemsize)
        return Stored(StoredTensor(dtype, shape, data), dtype.name, data)
    try:
        import gguf
    except ImportError:
        raise missing_extra(f"reading the quantized tensors of {file.path}", "gguf", "gguf") from None
    if code not in gguf.GGML_QUANT_SIZES:
        raise WeightsmithError(
            f"'{name}' in {file.path} has the unknown type {code}. Run: pip install -U gguf"
        )
    type_ = gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[type_]
    if not shape or shape[-1] % block:
        raise Malformed(f"the rows of {name!r} are no whole blocks of {type_.name}")
    data = FileBlob(file, start, math.prod(shape) // block * block_bytes)

    def pieces() -> Iterator[Array]:
        for piece in data.pieces(0, data.size, CHUNK // block * block_bytes):
            try:
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(piece.reshape(-1, block_bytes), type_)
            except NotImplementedError:
                raise WeightsmithError(
                    f"'{name}' in {file.path} is {type_.name}, which the gguf package can't decode"
                ) from None
            yield values.reshape(-1)

    return Stored(StreamTensor(FLOAT32, shape, pieces), type_.name.lower(), data)


def _require_apart(stored: dict[str, Stored], size: int) -> None:
    end = 0
    for start, length, name in sorted((s.data.start, s.data.size, name) for name, s in stored.items()):
        if start < end:
            raise Malformed(f"the data of {name!r} overlaps another tensor's")
        if (end := start + length) > size:
            raise Malformed(f"the data of {name!r} lies outside its {size:,} bytes, as in a truncated file")
