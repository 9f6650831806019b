"""Turns tensors into the parts that a sparse file stores. The parts are lazy: the writer streams them.

A file's header needs the counts before any data, and each part is then streamed on its own. Reading,
masking and casting the source again for each would take most of the time. So `Sieve` separates the values
from the zeros once, and keeps them in a temporary file about as large as the artifact.
"""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np

from weightsmith.checkpoints.sparse.layout import (
    FORMAT,
    VERSION,
    Encoding,
    TensorLayout,
    as_matrix,
    index_parts,
    part_name,
)
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.elements import ZeroCount, any_bit_set, bits, has_zero, negative_zero
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights

Choice = Literal["auto", "bitmask", "csr", "coo"]


class SparseChunk(NamedTuple):
    """One chunk of a tensor, without the elements that are +0."""

    # A bit for each element, lowest first, set where it has a value.
    plane: Array
    values: Array

    def indices(self) -> Array:
        """The values' indices in the chunk."""
        return np.flatnonzero(np.unpackbits(self.plane, bitorder="little").view(bool))

    def only(self, chosen: Array) -> "SparseChunk":
        """The chunk with only the values where `chosen` is true."""
        flags = np.zeros(8 * self.plane.size, bool)
        flags[self.indices()] = chosen
        return SparseChunk(np.packbits(flags, bitorder="little"), self.values.compress(chosen))


# Streams a tensor's sparse chunks anew on each call.
SparseChunks = Callable[[], Iterator[SparseChunk]]


@dataclass(frozen=True, slots=True)
class Sieved:
    """A tensor with its zeros counted, and its other elements ready to be streamed."""

    tensor: Tensor
    zeros: ZeroCount
    chunks: SparseChunks


@dataclass(frozen=True, slots=True)
class EncodedTensor:
    """A tensor as the parts that one encoding stores."""

    encoding: Encoding
    # By part name. A dense tensor is its own only part.
    parts: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


class _SavedChunk(NamedTuple):
    """Where a sparse chunk is in the temporary file. Its plane follows its values."""

    offset: int
    values_bytes: int
    plane_bytes: int


class Sieve:
    """Separates tensors' values from their zeros, in a temporary file in `folder`. Threads may share it.

    What it returns can be read until its `with` block ends.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._file.close()

    def sieve(self, tensor: Tensor) -> Sieved:
        """Count a tensor's zeros in one pass, and save its other elements if it seems to be sparse."""
        read_again = partial(_sparse_chunks, tensor)
        if not has_zero(tensor.dtype):
            return Sieved(tensor, ZeroCount(0, 0), read_again)
        sign = negative_zero(tensor.dtype)
        saved: list[_SavedChunk] | None = []
        positive = negative = 0
        for chunk in tensor.chunks():
            kept = any_bit_set(chunk)
            positive += chunk.size - int(np.count_nonzero(kept))
            if not positive:
                # This is most likely a dense tensor, and a copy of it would never be read.
                saved = None
            elif saved is not None:
                sparse = _sparse_chunk(chunk, kept)
                saved.append(self._save(sparse))
                # Any -0.0 is among these, and they are fewer to search.
                chunk = sparse.values
            if sign:
                negative += int(np.count_nonzero(bits(chunk) == sign))
        zeros = ZeroCount(positive, negative)
        if saved is None:
            return Sieved(tensor, zeros, read_again)
        return Sieved(tensor, zeros, partial(self._load, saved, tensor.dtype.storage))

    def _save(self, chunk: SparseChunk) -> _SavedChunk:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(chunk.values.view("u1").data)
            self._file.write(chunk.plane.data)
        return _SavedChunk(offset, chunk.values.nbytes, chunk.plane.nbytes)

    def _load(self, saved: list[_SavedChunk], dtype: np.dtype[Any]) -> Iterator[SparseChunk]:
        for chunk in saved:
            with self._lock:
                self._file.seek(chunk.offset)
                values = self._file.read(chunk.values_bytes)
                plane = self._file.read(chunk.plane_bytes)
            yield SparseChunk(np.frombuffer(plane, np.uint8), np.frombuffer(values, dtype))


def encode(sieved: Sieved, choice: Choice) -> EncodedTensor:
    """The smallest form that `choice` allows. Among equals, the simplest to decode."""
    tensor = sieved.tensor
    dense = EncodedTensor("dense", {"": tensor})
    if not (tensor.shape and tensor.size and has_zero(tensor.dtype) and tensor.dtype.safetensors):
        return dense
    if choice != "auto":
        forms = _forms(sieved, choice)
    elif sieved.zeros.total:
        forms = [dense, *_forms(sieved, "bitmask"), *_forms(sieved, "coo"), *_forms(sieved, "csr")]
    else:
        return dense
    return min(forms, key=lambda form: form.nbytes)


def assemble(
    weights: Weights, encoded: Mapping[Tensor, EncodedTensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of the safetensors file. `weights` must have come from `storable`."""
    stored: dict[str, Tensor] = {}
    layouts: dict[str, TensorLayout] = {}
    first_names: dict[Tensor, str] = {}
    for name, tensor in weights.items():
        first_name = first_names.setdefault(tensor, name)
        if first_name != name:
            layouts[name] = TensorLayout("tied", tensor.shape, first_name)
            continue
        _check_part_names(name, weights)
        form = encoded[tensor]
        layouts[name] = TensorLayout(form.encoding, tensor.shape)
        if form.encoding == "dense":
            stored[name] = form.parts[""]
        else:
            stored |= {part_name(name, part): data for part, data in form.parts.items()}
    metadata = {"format": FORMAT, "version": str(VERSION)}
    state = {"tensors": msgspec.to_builtins(layouts), "modules": weights.metadata, "extras": weights.extras}
    for key, value in state.items():
        if value:
            metadata[key] = json.dumps(value, separators=(",", ":"))
    return stored, metadata


def storable(weights: Weights) -> Weights:
    """The weights without those parts of their `_metadata` and extras that the file can't hold exactly."""
    metadata = {key: value for key, value in weights.metadata.items() if _is_json({key: value})}
    extras = {key: value for key, value in weights.extras.items() if _is_json({key: value})}
    return Weights(weights, metadata, extras)


def _sparse_chunks(tensor: Tensor) -> Iterator[SparseChunk]:
    return (_sparse_chunk(chunk, any_bit_set(chunk)) for chunk in tensor.chunks())


def _sparse_chunk(chunk: Array, kept: Array) -> SparseChunk:
    return SparseChunk(np.packbits(kept, bitorder="little"), chunk.compress(kept))


def _forms(sieved: Sieved, encoding: Encoding) -> list[EncodedTensor]:
    """The ways to store a tensor in one encoding: with any -0.0 among its values, or as a bit each."""
    tensor = sieved.tensor
    zeros = sieved.zeros
    plain = _encode_as(tensor, encoding, sieved.chunks, tensor.size - zeros.positive)
    if not zeros.negative:
        return [plain]
    # `weight * mask` makes -0.0 of each negative weight that it prunes. A bit each keeps those exact.
    nonzeros = _encode_as(
        tensor, encoding, partial(_without_negative_zeros, sieved), tensor.size - zeros.total
    )
    signs = _encode_as(tensor, "bitmask", partial(_only_negative_zeros, sieved), zeros.negative)
    return [plain, EncodedTensor(encoding, nonzeros.parts | {"negative_zeros": signs.parts["mask"]})]


def _check_part_names(name: str, weights: Weights) -> None:
    for part in ("values", "mask", "positions", "row_ends", "columns", "negative_zeros"):
        if part_name(name, part) in weights:
            raise WeightsmithError(
                f"the sparse format keeps the name '{part_name(name, part)}' for a part of '{name}'. "
                "Rename or drop that tensor."
            )


def _is_json(data: Any) -> bool:
    """Whether the data comes back from JSON unchanged."""
    try:
        # Comparing notices tuples that became lists, and numbers as keys that became text.
        return bool(msgspec.json.decode(json.dumps(data, allow_nan=False)) == data)
    except (TypeError, ValueError, msgspec.DecodeError):
        return False


def _encode_as(tensor: Tensor, encoding: Encoding, chunks: SparseChunks, count: int) -> EncodedTensor:
    """The lazy parts that store the `count` values of `chunks` in one encoding."""
    parts: dict[str, Tensor] = {
        "values": StreamTensor(tensor.dtype, [count], lambda: (sparse.values for sparse in chunks()))
    }
    for part, (dtype, length) in index_parts(encoding, tensor.shape, count).items():
        parts[part] = StreamTensor(dtype, [length], partial(_index_part, part, chunks, tensor.shape, dtype))
    return EncodedTensor(encoding, parts)


def _only_negative_zeros(sieved: Sieved) -> Iterator[SparseChunk]:
    for chunk in sieved.chunks():
        yield chunk.only(bits(chunk.values) == negative_zero(sieved.tensor.dtype))


def _without_negative_zeros(sieved: Sieved) -> Iterator[SparseChunk]:
    for chunk in sieved.chunks():
        yield chunk.only(bits(chunk.values) != negative_zero(sieved.tensor.dtype))


def _index_part(part: str, chunks: SparseChunks, shape: tuple[int, ...], dtype: DType) -> Iterator[Array]:
    """Stream one of the parts that say where the values go."""
    height, width = as_matrix(shape)
    values_before = 0
    for number, chunk in enumerate(chunks()):
        start = number * CHUNK
        if part == "mask":
            index = chunk.plane
        elif part == "positions":
            index = chunk.indices() + start
        elif part == "columns":
            index = (chunk.indices() + start) % width
        else:
            # "row_ends": for each row that ends in this chunk, the number of values up to its end.
            rows = np.arange(start // width, min((start + CHUNK) // width, height))
            index = np.searchsorted(chunk.indices(), (rows + 1) * width - start) + values_before
        values_before += chunk.values.size
        yield index.astype(dtype.storage, copy=False)
