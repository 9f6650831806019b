"""Reads a checkpoint's tensors on another core, while the model that will take them is constructed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from weightsmith.tensors.tensor import Array, Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.threads import in_background

# What this can add to the memory of a constructor that loads weights of its own.
_MAX_TOTAL_BYTES = 256 << 20
# With smaller tensors, the two threads lose more time waiting for the GIL than they gain.
_MIN_TENSOR_BYTES = 64 << 10


class _PrefetchedTensor(Tensor):
    """A tensor whose first `array()` may have been read already. After that it is like the one it wraps."""

    __slots__ = ("_buffer", "_is_read", "_lock", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor
        self._lock = threading.Lock()
        self._is_read = False
        # Allocated by the model's thread, since glibc lets only that one use the memory afterwards.
        self._buffer: Array | None = np.empty(tensor.size, tensor.dtype.storage)

    def chunks(self) -> Iterator[Array]:
        return self._tensor.chunks()

    def array(self) -> Array:
        self.prefetch()
        buffer = self.take_buffer()
        if buffer is None:
            return self._tensor.array()
        return buffer.reshape(self.shape)

    def prefetch(self) -> None:
        """Fill the buffer, unless that is done or it has been taken."""
        with self._lock:
            if self._buffer is not None and not self._is_read:
                self._tensor.copy_into(self._buffer)
                self._is_read = True

    def take_buffer(self) -> Array | None:
        """Give up the buffer. Only the first call gets it."""
        with self._lock:
            buffer = self._buffer
            self._buffer = None
        return buffer


@contextmanager
def reading_ahead(weights: Weights) -> Iterator[Weights]:
    """Give the same weights, while a thread reads them. What the block hasn't asked for is then freed."""
    prefetched: dict[Tensor, _PrefetchedTensor] = {}
    budget = _MAX_TOTAL_BYTES
    for tensor in weights.names_by_tensor():
        if _MIN_TENSOR_BYTES <= tensor.nbytes <= budget:
            prefetched[tensor] = _PrefetchedTensor(tensor)
            budget -= tensor.nbytes

    def prefetch_all(finished: threading.Event) -> None:
        # No error is lost: whoever asks for a damaged tensor reads it again, and gets the error then.
        with suppress(Exception):
            # The model takes them from the front, so the two threads meet and don't wait for each other.
            for tensor in reversed(prefetched.values()):
                if finished.is_set():
                    return
                tensor.prefetch()

    try:
        with in_background(prefetch_all):
            yield weights.wrap(lambda tensor: prefetched.get(tensor, tensor))
    finally:
        for tensor in prefetched.values():
            tensor.take_buffer()
