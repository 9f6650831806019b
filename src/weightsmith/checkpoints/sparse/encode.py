"""Turns tensors into the parts that a sparse file stores. The parts are lazy: the writer streams them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from weightsmith.checkpoints.search.state_dicts import is_extra
from weightsmith.checkpoints.sparse.layout import (
    FORMAT,
    VERSION,
    Encoding,
    TensorLayout,
    as_matrix,
    index_parts,
    part_name,
)
from weightsmith.checkpoints.sparse.sieve import Run, Runs, Sieved
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.bits import bits, has_zero, negative_zero
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor
from weightsmith.tensors.weights import Weights

Choice = Literal["auto", "bitmask", "csr", "coo"]


@dataclass(frozen=True, slots=True)
class Encoded:
    encoding: Encoding
    # By part name. A dense tensor is its own only part.
    parts: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


def encode(sieved: Sieved, choice: Choice) -> Encoded:
    """The smallest form that `choice` allows. Among equals, the simplest to decode."""
    tensor, zeros = sieved.tensor, sieved.zeros
    dense = Encoded("dense", {"": tensor})
    if not (tensor.shape and tensor.size and has_zero(tensor.dtype) and tensor.dtype.safetensors):
        return dense
    if choice == "auto" and not zeros.total:
        return dense
    encodings: tuple[Encoding, ...] = ("bitmask", "coo", "csr") if choice == "auto" else (choice,)
    forms = [dense] if choice == "auto" else []
    for encoding in encodings:
        forms.append(_form(tensor, encoding, sieved.runs, tensor.size - zeros.positive))
        if zeros.negative:
            # `weight * mask` leaves half of the zeros negative. A bit each keeps them exact, and small.
            form = _form(tensor, encoding, partial(_by_sign, sieved, False), tensor.size - zeros.total)
            signs = _form(tensor, "bitmask", partial(_by_sign, sieved, True), zeros.negative).parts["mask"]
            forms.append(Encoded(encoding, form.parts | {"negative_zeros": signs}))
    return min(forms, key=lambda form: form.nbytes)


def assemble(weights: Weights, encoded: Mapping[Tensor, Encoded]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of the safetensors file. `storable(weights)` must be `weights`."""
    stored: dict[str, Tensor] = {}
    entries: dict[str, TensorLayout] = {}
    first: dict[Tensor, str] = {}
    for name, tensor in weights.items():
        if (owner := first.setdefault(tensor, name)) != name:
            entries[name] = TensorLayout("tied", tensor.shape, owner)
            continue
        entries[name] = TensorLayout(encoded[tensor].encoding, tensor.shape)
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


def _form(tensor: Tensor, encoding: Encoding, runs: Runs, count: int) -> Encoded:
    parts: dict[str, Tensor] = {
        "values": StreamTensor(tensor.dtype, [count], lambda: (run.values for run in runs()))
    }
    for part, (dtype, length) in index_parts(encoding, tensor.shape, count).items():
        parts[part] = StreamTensor(dtype, [length], partial(_index, part, runs, tensor.shape, dtype))
    return Encoded(encoding, parts)


def _by_sign(sieved: Sieved, negative_zeros: bool) -> Iterator[Run]:
    """The runs with nothing but their negative zeros, or with everything else."""
    for run in sieved.runs():
        yield run.only((bits(run.values) == negative_zero(sieved.tensor.dtype)) == negative_zeros)


def _index(part: str, runs: Runs, shape: tuple[int, ...], dtype: DType) -> Iterator[Array]:
    (height, width), before = as_matrix(shape), 0
    for number, run in enumerate(runs()):
        start = number * CHUNK
        if part == "mask":
            index = run.plane
        elif part == "positions":
            index = run.indices() + start
        elif part == "columns":
            index = (run.indices() + start) % width
        else:
            ending = np.arange(start // width, min((start + CHUNK) // width, height))
            index = np.searchsorted(run.indices(), (ending + 1) * width - start) + before
        before += run.values.size
        yield index.astype(dtype.storage, copy=False)
