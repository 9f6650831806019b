"""Reads a checkpoint's tensors on another core, while the model that will take them is constructed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from weightsmith.background import in_background
from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights

# What this can add to the memory of a constructor that loads weights of its own.
_MOST_BYTES = 256 << 20
# With smaller tensors, the two threads lose more time waiting for the GIL than they gain.
_LEAST_BYTES = 64 << 10


class _Early(Tensor):
    """Its first `array` may have been read already. From then on it is like the tensor behind it."""

    __slots__ = ("_is_read", "_lock", "_room", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor, self._lock, self._is_read = tensor, threading.Lock(), False
        # Allocated by the model's thread, since glibc lets only that one use the memory afterwards.
        self._room: Array | None = np.empty(tensor.size, tensor.dtype.storage)

    def chunks(self) -> Iterator[Array]:
        return self._tensor.chunks()

    def array(self) -> Array:
        self.read()
        room = self.take()
        return self._tensor.array() if room is None else room.reshape(self.shape)

    def read(self) -> None:
        with self._lock:
            if self._room is not None and not self._is_read:
                self._tensor.copy_into(self._room)
                self._is_read = True

    def take(self) -> Array | None:
        with self._lock:
            room, self._room = self._room, None
        return room


@contextmanager
def reading_ahead(weights: Weights) -> Iterator[Weights]:
    """Gives the same weights. What has not been asked for by the end of the block is let go."""
    early: dict[Tensor, _Early] = {}
    room = _MOST_BYTES
    for tensor in weights.names_by_tensor():
        if _LEAST_BYTES <= tensor.nbytes <= room:
            early[tensor] = _Early(tensor)
            room -= tensor.nbytes

    def read(finished: threading.Event) -> None:
        # Whoever asks for a damaged tensor reads it again, and gets the error.
        with suppress(Exception):
            # The model takes them from the front, so the two threads meet and don't wait for each other.
            for each in reversed(early.values()):
                if not finished.is_set():
                    each.read()

    try:
        with in_background(read):
            yield weights.wrap(lambda tensor: early.get(tensor, tensor))
    finally:
        for each in early.values():
            each.take()
