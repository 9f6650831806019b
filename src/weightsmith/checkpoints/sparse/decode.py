"""Reads the sparse container: a safetensors file whose tensors are the parts of encoded ones."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from weightsmith.checkpoints.inert import AttributedDict
from weightsmith.checkpoints.sparse.layout import (
    BYTE,
    FORMAT,
    MOST_ELEMENTS,
    VERSION,
    Encoding,
    TensorLayout,
    as_matrix,
    index_parts,
    part_name,
    plane_length,
)
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.bits import bits, negative_zero
from weightsmith.tensors.elements import Cursor, scatter
from weightsmith.tensors.tensor import CHUNK, Array, Tensor


def is_sparse(metadata: Mapping[str, str]) -> bool:
    return metadata.get("format") == FORMAT


def decode_sparse(stored: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    """The state dict, with lazy dense tensors. The header is validated now, indices as they stream."""
    unused = dict(stored)
    tensors: dict[str, Tensor] = {}
    for name, entry in _entries(metadata, path).items():
        if entry.encoding == "tied":
            if entry.to not in tensors:
                raise _damaged(path, f"'{name}' is tied to '{entry.to}', which doesn't come before it")
            tensors[name] = tensors[entry.to]
        elif entry.encoding == "dense":
            tensors[name] = _claim(unused, name, path)
        else:
            tensors[name] = _EncodedTensor(name, entry.encoding, entry.shape, unused, path)
        if tensors[name].shape != entry.shape:
            raise _damaged(
                path, f"'{name}' is stored as {tensors[name]!r}, but listed as {list(entry.shape)}"
            )
    if unused:
        raise _damaged(path, f"its metadata doesn't account for {listing(unused)}")
    versions, extras = decode_state(metadata, path)
    if twice := [name for name in extras if name in tensors]:
        raise _damaged(path, f"it lists {listing(twice)} twice")
    state_dict = AttributedDict(tensors | extras)
    state_dict.state = {"_metadata": versions}
    return state_dict


def decode_state(metadata: Mapping[str, str], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict's `_metadata`, and its entries that aren't tensors."""
    return _json_object(metadata, "modules", path), _json_object(metadata, "extras", path)


def _json_object(metadata: Mapping[str, str], key: str, path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(metadata.get(key, "{}"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged(path, f"'{key}' in its metadata is not a JSON object") from None


def _entries(metadata: Mapping[str, str], path: Path) -> dict[str, TensorLayout]:
    if (version := metadata.get("version")) != str(VERSION):
        if version is None or not version.isdecimal() or not version.strip("0"):
            raise _damaged(path, "its metadata has no valid version")
        raise WeightsmithError(
            f"{path} is version {version[:20]} of the sparse format, and this Weightsmith reads version "
            f"{VERSION}. Upgrade Weightsmith."
        )
    try:
        entries = msgspec.json.decode(metadata.get("tensors", ""), type=dict[str, TensorLayout])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _damaged(path, f"'tensors' in its metadata is not valid ({error})") from None
    if sum(math.prod(entry.shape) for entry in entries.values() if entry.encoding != "tied") > MOST_ELEMENTS:
        raise _damaged(path, f"it declares more than the limit of {MOST_ELEMENTS:,} elements")
    return entries


def _claim(unused: dict[str, Tensor], name: str, path: Path) -> Tensor:
    if name not in unused:
        raise _damaged(path, f"it lacks '{name}'")
    return unused.pop(name)


def _damaged(path: Path, problem: str) -> WeightsmithError:
    return WeightsmithError(f"{path} is a damaged sparse file: {problem}. Build or download it again.")


class _EncodedTensor(Tensor):
    __slots__ = ("_encoding", "_name", "_parts", "_path", "_values")

    def __init__(
        self, name: str, encoding: Encoding, shape: tuple[int, ...], unused: dict[str, Tensor], path: Path
    ) -> None:
        self._name, self._encoding, self._path = name, encoding, path
        self._values = _claim(unused, part_name(name, "values"), path)
        super().__init__(self._values.dtype, shape)
        if not self.size or len(self._values.shape) != 1 or self._values.size > self.size:
            raise self._fault(f"can't be {list(shape)} with values of shape {list(self._values.shape)}")
        wanted = index_parts(encoding, shape, self._values.size)
        if part_name(name, "negative_zeros") in unused and negative_zero(self.dtype):
            wanted["negative_zeros"] = BYTE, plane_length(self.size)
        self._parts = {part: _claim(unused, part_name(name, part), path) for part in wanted}
        for part, (dtype, length) in wanted.items():
            if (self._parts[part].dtype, self._parts[part].shape) != (dtype, (length,)):
                raise self._fault(f"has {part} of {self._parts[part]!r}, not {dtype} [{length}]")

    def chunks(self) -> Iterator[Array]:
        chunks = scatter(self.dtype, self.size, self._entries())
        if "negative_zeros" not in self._parts:
            return chunks
        return self._with_signs(chunks)

    def _with_signs(self, chunks: Iterator[Array]) -> Iterator[Array]:
        for chunk, negative in zip(chunks, self._plane("negative_zeros"), strict=True):
            pattern = bits(chunk)
            if (negative & (pattern != 0)).any():
                raise self._fault("has both a value and a negative zero in one place")
            pattern |= negative.astype(pattern.dtype) << (8 * chunk.itemsize - 1)
            yield chunk

    def _entries(self) -> Iterator[tuple[Array, Array]]:
        readers = {"bitmask": self._bitmask, "coo": self._coo, "csr": self._csr}
        values, left, last = Cursor(self._values), self._values.size, -1
        for positions in readers[self._encoding]():
            if not positions.size:
                continue
            if positions[0] <= last or (self._encoding != "bitmask" and not _ascends(positions)):
                raise self._fault("has indices that are out of order")
            left, last = left - positions.size, int(positions[-1])
            if left < 0:
                break
            yield positions, values.take(positions.size)
        if left:
            raise self._fault(
                f"has {self._values.size:,} values, but places for {'fewer' if left > 0 else 'more'}"
            )

    def _bitmask(self) -> Iterator[Array]:
        for number, kept in enumerate(self._plane("mask")):
            yield np.flatnonzero(kept) + number * CHUNK

    def _coo(self) -> Iterator[Array]:
        for positions in self._parts["positions"].chunks():
            yield self._below(positions, self.size)

    def _csr(self) -> Iterator[Array]:
        columns, width = Cursor(self._parts["columns"]), as_matrix(self.shape)[1]
        done = 0
        for number, stored in enumerate(self._parts["row_ends"].chunks()):
            ends = np.concatenate([[done], self._below(stored, self._values.size + 1)])
            if (ends[1:] < ends[:-1]).any():
                raise self._fault("has rows that end before they start")
            row_starts = (np.arange(stored.size) + number * CHUNK) * width
            while done < ends[-1]:
                stop = min(done + CHUNK, int(ends[-1]))
                positions = np.repeat(row_starts, np.diff(ends.clip(done, stop)))
                yield positions + self._below(columns.take(stop - done), width)
                done = stop

    def _plane(self, part: str) -> Iterator[Array]:
        """One boolean for each element, in runs that line up with chunks."""
        packed = Cursor(self._parts[part])
        for start in range(0, self.size, CHUNK):
            flags = np.unpackbits(packed.take(CHUNK // 8), bitorder="little").view(bool)
            if flags[self.size - start :].any():
                raise self._fault(f"has bits set past the end of its {part}")
            yield flags[: self.size - start]

    def _below(self, indices: Array, limit: int) -> Array:
        if int(indices.max()) >= limit:
            raise self._fault("has an index out of range")
        return indices.astype(np.int64)

    def _fault(self, problem: str) -> WeightsmithError:
        return _damaged(self._path, f"'{self._name}' {problem}")


def _ascends(positions: Array) -> bool:
    return bool((positions[1:] > positions[:-1]).all())
