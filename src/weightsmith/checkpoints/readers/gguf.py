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
_STRING = 8
_ARRAY = 9
# The struct format of each type of number in the metadata.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_PLAIN_DTYPES = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip


@dataclass(frozen=True)
class GgufTensor:
    """A tensor of a GGUF file: its values, its stored type and its stored bytes."""

    # A quantized tensor gives the float32 values that its blocks stand for.
    tensor: Tensor
    # A dtype's name, or a quantized type's such as q4_k.
    type: str
    data: FileBlob


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file's metadata and tensors, by name."""

    metadata: dict[str, Any]
    stored: dict[str, GgufTensor]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: stored.tensor for name, stored in self.stored.items()}


def read_gguf(file: SourceFile) -> Checkpoint:
    """A checkpoint of the file's tensors. One part of a split model is refused."""
    parsed = parse_gguf(file)
    if parsed.metadata.get("split.count", 1) not in (0, 1):
        raise WeightsmithError(
            f"{file.path} is one part of a split GGUF model. Join the parts with: llama-gguf-split --merge"
        )
    return Checkpoint(file.path, "gguf", (file.path,), parsed.tensors)


def parse_gguf(file: SourceFile) -> GgufFile:
    """Read and validate the header. No tensor's data is read."""
    header = _HeaderReader(file)
    if header.take(4) != MAGIC:
        raise Malformed("it doesn't start as a GGUF file does")
    _check_version(file, header.number("I"))
    tensor_count, key_count = header.numbers("Q", 2)
    if tensor_count > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    metadata = header.metadata(key_count)
    infos = header.tensor_infos(tensor_count)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise Malformed("its general.alignment is not a power of two")
    padding = -header.position % alignment
    data_start = header.position + padding
    stored = {
        name: _open_tensor(file, name, shape, code, data_start + offset)
        for name, (shape, code, offset) in infos.items()
    }
    _check_data_ranges(stored, file.size)
    return GgufFile(metadata, stored)


def _check_version(file: SourceFile, version: int) -> None:
    if version in (2, 3):
        return
    what = f"of version {version}"
    if version in (2 << 24, 3 << 24):
        what = "big-endian"
    raise WeightsmithError(f"{file.path} is a GGUF file {what}. Little-endian versions 2 and 3 are read.")


class _HeaderReader:
    """Reads a header's fields in order, within the limits, and loads more of the file as it goes."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._data = b""
        self._values = 0
        self.position = 0

    def metadata(self, count: int) -> dict[str, Any]:
        self.spend(count)
        metadata: dict[str, Any] = {}
        for _ in range(count):
            key = self.name(metadata)
            [metadata[key]] = self.values(self.number("I"), 1)
        return metadata

    def tensor_infos(self, count: int) -> dict[str, tuple[tuple[int, ...], int, int]]:
        """Each tensor's shape, the code of its type, and its offset in the data."""
        infos: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for _ in range(count):
            name = self.name(infos)
            rank = self.number("I")
            if rank > limits.DIMENSIONS:
                raise PastLimit(limits.DIMENSIONS, "dimensions")
            # GGUF lists the fastest axis first.
            shape = checked_shape(self.numbers("Q", rank)[::-1])
            code = self.number("I")
            offset = self.number("Q")
            infos[name] = shape, code, offset
        return infos

    def take(self, length: int) -> bytes:
        start = self.position
        self.position += length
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
        length = int.from_bytes(self.take(8), "little")
        return self.take(length).decode(errors="backslashreplace")

    def name(self, taken: dict[str, Any]) -> str:
        name = self.text()
        if len(name) > limits.NAME_LENGTH:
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


def _open_tensor(file: SourceFile, name: str, shape: tuple[int, ...], code: int, start: int) -> GgufTensor:
    if code in _PLAIN_DTYPES:
        dtype = DTYPES[_PLAIN_DTYPES[code]]
        data = FileBlob(file, start, math.prod(shape) * dtype.itemsize)
        return GgufTensor(StoredTensor(dtype, shape, data), dtype.name, data)
    return _open_quantized(file, name, shape, code, start)


def _open_quantized(file: SourceFile, name: str, shape: tuple[int, ...], code: int, start: int) -> GgufTensor:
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

    return GgufTensor(StreamTensor(FLOAT32, shape, pieces), type_.name.lower(), data)


def _check_data_ranges(stored: dict[str, GgufTensor], size: int) -> None:
    """Refuse tensors that overlap, or that end after the file's `size`."""
    ranges = sorted((tensor.data.start, tensor.data.size, name) for name, tensor in stored.items())
    end = 0
    for start, length, name in ranges:
        if start < end:
            raise Malformed(f"the data of {name!r} overlaps another tensor's")
        end = start + length
        if end > size:
            raise Malformed(f"the data of {name!r} lies outside its {size:,} bytes, as in a truncated file")
