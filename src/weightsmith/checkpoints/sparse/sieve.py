"""Separates tensors from their zeros, once.

A file's header needs the counts before any data, and each part is then streamed on its own. Reading,
masking and casting the source again for each would take most of the time, so the first pass sets what
it finds aside, in a temporary file about as large as the artifact.
"""

import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from weightsmith.tensors.bits import bits, has_zero, negative_zero
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.zeros import ZeroCount, any_bit_set


class Run(NamedTuple):
    """One chunk of a tensor, without the elements that are +0."""

    # A bit for each element, lowest first, set where it has a value.
    plane: Array
    values: Array

    def indices(self) -> Array:
        """The values' indices in the chunk."""
        return np.flatnonzero(np.unpackbits(self.plane, bitorder="little").view(bool))

    def only(self, chosen: Array) -> "Run":
        """With the values where `chosen` is true."""
        flags = np.zeros(8 * self.plane.size, bool)
        flags[self.indices()] = chosen
        return Run(np.packbits(flags, bitorder="little"), self.values.compress(chosen))


Runs = Callable[[], Iterator[Run]]


@dataclass(frozen=True, slots=True)
class Sieved:
    tensor: Tensor
    zeros: ZeroCount
    runs: Runs


class Sieve:
    """What it returns can be read until the block ends. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._file.close()

    def sieve(self, tensor: Tensor) -> Sieved:
        afresh = partial(_runs, tensor)
        if not has_zero(tensor.dtype):
            return Sieved(tensor, ZeroCount(0, 0), afresh)
        sign = negative_zero(tensor.dtype)
        saved: list[tuple[int, int, int]] | None = []
        positive = negative = 0
        for chunk in tensor.chunks():
            kept = any_bit_set(chunk)
            positive += chunk.size - int(np.count_nonzero(kept))
            if not positive:
                # This is most likely a dense tensor, and a copy of it would never be read.
                saved = None
            elif saved is not None:
                run = _run(chunk, kept)
                saved.append(self._save(run))
                chunk = run.values
            if sign:
                negative += int(np.count_nonzero(bits(chunk) == sign))
        runs = afresh if saved is None else partial(self._load, saved, tensor.dtype.storage)
        return Sieved(tensor, ZeroCount(positive, negative), runs)

    def _save(self, run: Run) -> tuple[int, int, int]:
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(run.values.view("u1").data)
            self._file.write(run.plane.data)
        return offset, run.values.nbytes, run.plane.nbytes

    def _load(self, saved: list[tuple[int, int, int]], dtype: np.dtype[Any]) -> Iterator[Run]:
        for offset, values, plane in saved:
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(values), self._file.read(plane)
            yield Run(np.frombuffer(data[1], np.uint8), np.frombuffer(data[0], dtype))


def _runs(tensor: Tensor) -> Iterator[Run]:
    return (_run(chunk, any_bit_set(chunk)) for chunk in tensor.chunks())


def _run(chunk: Array, kept: Array) -> Run:
    return Run(np.packbits(kept, bitorder="little"), chunk.compress(kept))
