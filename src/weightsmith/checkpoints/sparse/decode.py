"""Reads the sparse container: a safetensors file whose tensors are the parts of encoded ones."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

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
from weightsmith.checkpoints.tree import AttributedDict
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.elements import Cursor, bits, negative_zero, scatter
from weightsmith.tensors.tensor import CHUNK, Array, Tensor


def is_sparse(metadata: Mapping[str, str]) -> bool:
    """Whether a safetensors file with this metadata is our sparse container."""
    return metadata.get("format") == FORMAT


def decode_sparse(stored: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    """The state dict, with lazy dense tensors. The header is validated now, indices as they stream."""
    unused = dict(stored)
    tensors: dict[str, Tensor] = {}
    for name, layout in _layouts(metadata, path).items():
        if layout.encoding == "tied":
            if layout.to not in tensors:
                raise _damaged(path, f"'{name}' is tied to '{layout.to}', which doesn't come before it")
            tensors[name] = tensors[layout.to]
        elif layout.encoding == "dense":
            tensors[name] = _claim(unused, name, path)
        else:
            tensors[name] = _DecodedTensor(name, layout.encoding, layout.shape, unused, path)
        if tensors[name].shape != layout.shape:
            raise _damaged(
                path, f"'{name}' is stored as {tensors[name]!r}, but listed as {list(layout.shape)}"
            )
    if unused:
        raise _damaged(path, f"its metadata doesn't account for {listing(unused)}")
    versions = _json_object(metadata, "modules", path)
    extras = _json_object(metadata, "extras", path)
    if twice := [name for name in extras if name in tensors]:
        raise _damaged(path, f"it lists {listing(twice)} twice")
    state_dict = AttributedDict(tensors | extras)
    state_dict.state = {"_metadata": versions}
    return state_dict


def _json_object(metadata: Mapping[str, str], key: str, path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(metadata.get(key, "{}"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged(path, f"'{key}' in its metadata is not a JSON object") from None


def _layouts(metadata: Mapping[str, str], path: Path) -> dict[str, TensorLayout]:
    """How each tensor is stored, by a header whose version and total size have been checked."""
    version = metadata.get("version")
    if version != str(VERSION):
        if version is None or not version.isdecimal() or not version.strip("0"):
            raise _damaged(path, "its metadata has no valid version")
        raise WeightsmithError(
            f"{path} is version {version[:20]} of the sparse format, and this Weightsmith reads version "
            f"{VERSION}. Upgrade Weightsmith."
        )
    try:
        layouts = msgspec.json.decode(metadata.get("tensors", ""), type=dict[str, TensorLayout])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _damaged(path, f"'tensors' in its metadata is not valid ({error})") from None
    if (
        sum(math.prod(layout.shape) for layout in layouts.values() if layout.encoding != "tied")
        > MOST_ELEMENTS
    ):
        raise _damaged(path, f"it declares more than the limit of {MOST_ELEMENTS:,} elements")
    return layouts


def _claim(unused: dict[str, Tensor], name: str, path: Path) -> Tensor:
    """Take a stored tensor out of `unused`, so that none is used twice or left over."""
    if name not in unused:
        raise _damaged(path, f"it lacks '{name}'")
    return unused.pop(name)


def _damaged(path: Path, problem: str) -> WeightsmithError:
    return WeightsmithError(f"{path} is a damaged sparse file: {problem}. Build or download it again.")


class _DecodedTensor(Tensor):
    """A dense tensor that is streamed from its stored values and indices. It takes those out of `unused`."""

    __slots__ = ("_encoding", "_name", "_parts", "_path", "_values")

    def __init__(
        self, name: str, encoding: Encoding, shape: tuple[int, ...], unused: dict[str, Tensor], path: Path
    ) -> None:
        self._name = name
        self._encoding = encoding
        self._path = path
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
        chunks = scatter(self.dtype, self.size, self._positions_and_values())
        if "negative_zeros" not in self._parts:
            return chunks
        return self._with_signs(chunks)

    def _with_signs(self, chunks: Iterator[Array]) -> Iterator[Array]:
        """Set the sign bit of each zero that was -0.0."""
        for chunk, negative in zip(chunks, self._plane("negative_zeros"), strict=True):
            pattern = bits(chunk)
            if (negative & (pattern != 0)).any():
                raise self._fault("has both a value and a negative zero in one place")
            pattern |= negative.astype(pattern.dtype) << (8 * chunk.itemsize - 1)
            yield chunk

    def _positions_and_values(self) -> Iterator[tuple[Array, Array]]:
        readers = {"bitmask": self._bitmask_positions, "coo": self._coo_positions, "csr": self._csr_positions}
        values = Cursor(self._values)
        left = self._values.size
        last = -1
        for positions in readers[self._encoding]():
            if not positions.size:
                continue
            if positions[0] <= last or (self._encoding != "bitmask" and not _ascends(positions)):
                raise self._fault("has indices that are out of order")
            last = int(positions[-1])
            left -= positions.size
            if left < 0:
                raise self._fault(f"has {self._values.size:,} values, but places for more")
            yield positions, values.take(positions.size)
        if left:
            raise self._fault(f"has {self._values.size:,} values, but places for fewer")

    def _bitmask_positions(self) -> Iterator[Array]:
        for number, kept in enumerate(self._plane("mask")):
            yield np.flatnonzero(kept) + number * CHUNK

    def _coo_positions(self) -> Iterator[Array]:
        for positions in self._parts["positions"].chunks():
            yield self._checked_below(positions, self.size)

    def _csr_positions(self) -> Iterator[Array]:
        columns = Cursor(self._parts["columns"])
        _, width = as_matrix(self.shape)
        # How many values have their positions so far.
        done = 0
        for number, stored in enumerate(self._parts["row_ends"].chunks()):
            ends = np.concatenate([[done], self._checked_below(stored, self._values.size + 1)])
            if (ends[1:] < ends[:-1]).any():
                raise self._fault("has rows that end before they start")
            row_starts = (np.arange(stored.size) + number * CHUNK) * width
            while done < ends[-1]:
                stop = min(done + CHUNK, int(ends[-1]))
                positions = np.repeat(row_starts, np.diff(ends.clip(done, stop)))
                yield positions + self._checked_below(columns.take(stop - done), width)
                done = stop

    def _plane(self, part: str) -> Iterator[Array]:
        """One boolean for each element, in runs that line up with chunks."""
        packed = Cursor(self._parts[part])
        for start in range(0, self.size, CHUNK):
            flags = np.unpackbits(packed.take(CHUNK // 8), bitorder="little").view(bool)
            if flags[self.size - start :].any():
                raise self._fault(f"has bits set past the end of its {part}")
            yield flags[: self.size - start]

    def _checked_below(self, indices: Array, limit: int) -> Array:
        if int(indices.max()) >= limit:
            raise self._fault("has an index out of range")
        return indices.astype(np.int64)

    def _fault(self, problem: str) -> WeightsmithError:
        return _damaged(self._path, f"'{self._name}' {problem}")


def _ascends(positions: Array) -> bool:
    return bool((positions[1:] > positions[:-1]).all())
