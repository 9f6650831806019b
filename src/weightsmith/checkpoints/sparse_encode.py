"""Turns tensors into the parts that a sparse file stores. The parts are lazy: the writer streams them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from weightsmith.checkpoints.sparse_layout import (
    BYTE,
    FORMAT,
    VERSION,
    Encoding,
    Entry,
    as_matrix,
    index_parts,
    part_name,
    plane_length,
)
from weightsmith.checkpoints.state_dicts import is_extra
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.bits import bits, has_zero, negative_zero
from weightsmith.tensors.coordinates import Keeps, kept_positions, kept_values
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.tensors.zeros import ZeroCount, any_bit_set, not_zero

Choice = Literal["auto", "bitmask", "csr", "coo"]


@dataclass(frozen=True, slots=True)
class Encoded:
    encoding: Encoding
    # By part name. A dense tensor is its own only part.
    parts: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


def encode(tensor: Tensor, zeros: ZeroCount, choice: Choice) -> Encoded:
    """The smallest form that `choice` allows. Among equals, the simplest to decode."""
    dense = Encoded("dense", {"": tensor})
    if not (tensor.shape and tensor.size and has_zero(tensor.dtype) and tensor.dtype.safetensors):
        return dense
    if choice == "auto" and not zeros.total:
        return dense
    encodings: tuple[Encoding, ...] = ("bitmask", "coo", "csr") if choice == "auto" else (choice,)
    forms = [dense] if choice == "auto" else []
    for encoding in encodings:
        forms.append(_form(tensor, encoding, any_bit_set, tensor.size - zeros.positive))
        if zeros.negative:
            # `weight * mask` leaves half of the zeros negative. A bit each keeps them exact, and small.
            form = _form(tensor, encoding, partial(not_zero, dtype=tensor.dtype), tensor.size - zeros.total)
            signs = StreamTensor(BYTE, [plane_length(tensor.size)], partial(_negative_zeros, tensor))
            forms.append(Encoded(encoding, form.parts | {"negative_zeros": signs}))
    return min(forms, key=lambda form: form.nbytes)


def assemble(weights: Weights, encoded: Mapping[Tensor, Encoded]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of the safetensors file. `storable(weights)` must be `weights`."""
    stored: dict[str, Tensor] = {}
    entries: dict[str, Entry] = {}
    first: dict[Tensor, str] = {}
    for name, tensor in weights.items():
        if (owner := first.setdefault(tensor, name)) != name:
            entries[name] = Entry("tied", tensor.shape, owner)
            continue
        entries[name] = Entry(encoded[tensor].encoding, tensor.shape)
        for part, data in encoded[tensor].parts.items():
            stored[part_name(name, part) if part else name] = data
        for part in ("values", "mask", "positions", "row_ends", "columns", "negative_zeros"):
            if part_name(name, part) in weights:
                raise WeightsmithError(
                    f"the sparse format keeps the name '{part_name(name, part)}' for a part of '{name}'. "
                    "Rename or drop that tensor."
                )
    state = {"tensors": msgspec.to_builtins(entries), "modules": weights.metadata, "extras": weights.extras}
    return stored, {"format": FORMAT, "version": str(VERSION)} | {
        key: json.dumps(value, separators=(",", ":")) for key, value in state.items() if value
    }


def storable(weights: Weights) -> Weights:
    """Without the `_metadata` and the entries beside the tensors that JSON can't hold exactly."""
    metadata = {key: value for key, value in weights.metadata.items() if _is_json({key: value})}
    # At a file's top level, readers take any other name for the training loop's, such as `epoch`.
    extras = {
        key: value
        for key, value in weights.extras.items()
        if (is_extra(key) or "." in key) and _is_json({key: value})
    }
    return Weights(weights, metadata, extras)


def _is_json(data: Any) -> bool:
    try:
        # Comparing notices tuples that became lists, and numbers as keys that became text.
        return bool(msgspec.json.decode(json.dumps(data, allow_nan=False)) == data)
    except (TypeError, ValueError, msgspec.DecodeError):
        return False


def _form(tensor: Tensor, encoding: Encoding, keeps: Keeps, count: int) -> Encoded:
    parts: dict[str, Tensor] = {
        "values": StreamTensor(tensor.dtype, [count], partial(kept_values, tensor, keeps))
    }
    for part, (dtype, length) in index_parts(encoding, tensor.shape, count).items():
        parts[part] = StreamTensor(dtype, [length], partial(_INDEX_WRITERS[part], tensor, keeps, dtype))
    return Encoded(encoding, parts)


def _mask(tensor: Tensor, keeps: Keeps, _: DType) -> Iterator[Array]:
    for chunk in tensor.chunks():
        yield np.packbits(keeps(chunk), bitorder="little")


def _negative_zeros(tensor: Tensor) -> Iterator[Array]:
    return _mask(tensor, lambda chunk: bits(chunk) == negative_zero(tensor.dtype), BYTE)


def _positions(tensor: Tensor, keeps: Keeps, dtype: DType) -> Iterator[Array]:
    for positions in kept_positions(tensor, keeps):
        yield positions.astype(dtype.storage)


def _columns(tensor: Tensor, keeps: Keeps, dtype: DType) -> Iterator[Array]:
    width = as_matrix(tensor.shape)[1]
    for positions in kept_positions(tensor, keeps):
        yield (positions % width).astype(dtype.storage)


def _row_ends(tensor: Tensor, keeps: Keeps, dtype: DType) -> Iterator[Array]:
    width, before = as_matrix(tensor.shape)[1], 0
    for number, positions in enumerate(kept_positions(tensor, keeps)):
        start, stop = number * CHUNK, min((number + 1) * CHUNK, tensor.size)
        boundaries = np.arange(start // width + 1, stop // width + 1) * width
        yield (np.searchsorted(positions, boundaries) + before).astype(dtype.storage)
        before += positions.size


_INDEX_WRITERS = {"mask": _mask, "positions": _positions, "columns": _columns, "row_ends": _row_ends}
