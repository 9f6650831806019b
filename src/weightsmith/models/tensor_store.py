"""Named tensors kept on disk, so that a check's memory doesn't grow with its samples."""

import os
import tempfile
import weakref
from collections import ChainMap

import torch

from weightsmith.models.inputs import Tensors

# Where an entry starts in the file, and each of its tensors' name, dtype and shape.
_Layout = tuple[int, list[tuple[str, torch.dtype, torch.Size]]]


class TensorStore:
    """A mapping from keys to named tensors, whose values are in a temporary file."""

    def __init__(self) -> None:
        # The file has no name, so it goes with this process however that ends.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Its owner may add a layer, to keep some entries apart.
        self.index: ChainMap[str, _Layout] = ChainMap()

    def __contains__(self, key: str) -> bool:
        return key in self.index

    def __setitem__(self, key: str, tensors: Tensors) -> None:
        start = self._file.seek(0, os.SEEK_END)
        for tensor in tensors.values():
            if tensor.numel():
                self._file.write(_bytes(tensor.to_dense().resolve_conj().resolve_neg()))
        self.index[key] = start, [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]

    def __getitem__(self, key: str) -> Tensors:
        start, layout = self.index[key]
        self._file.seek(start)
        tensors = {name: torch.empty(shape, dtype=dtype) for name, dtype, shape in layout}
        for tensor in tensors.values():
            if tensor.numel():
                self._file.readinto(_bytes(tensor))
        return tensors

    def pop(self, key: str) -> Tensors:
        """Read an entry and forget it. Its bytes stay in the file."""
        tensors = self[key]
        del self.index[key]
        return tensors


def _bytes(tensor: torch.Tensor) -> memoryview:
    """A contiguous tensor's own memory, or that of a contiguous copy."""
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
