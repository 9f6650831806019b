"""NumPy's .npz archives and .npy files. Arrays of text and of objects stay inert."""

import io
import tokenize
import warnings
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob, FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.tree import Inert, Unreadable
from weightsmith.checkpoints.views import StoredTensor, c_strides, checked_shape
from weightsmith.tensors.dtypes import DTYPES

# NumPy refuses a header of more than 10,000 bytes.
_LONGEST_HEADER = 10_240
# What NumPy raises for a corrupt header, which it parses as a Python literal.
_HEADER_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    tokenize.TokenError,
    RecursionError,
    MemoryError,
)


def read_npz(archive: Archive) -> Checkpoint:
    """A checkpoint with one entry for each array."""
    tree = {
        name.removesuffix(".npy"): _array(member, member.head(_LONGEST_HEADER), repr(name))
        for name, member in archive.members.items()
    }
    return Checkpoint(archive.file.path, "npz", (archive.file.path,), tree)


def read_npy(file: SourceFile) -> Checkpoint:
    """A checkpoint whose whole tree is one array, or the dict that was pickled in it."""
    head = file.read_bytes(0, min(file.size, _LONGEST_HEADER))
    return Checkpoint(file.path, "npy", (file.path,), _array(FileBlob(file, 0, file.size), head, "its array"))


def _array(blob: Blob, head: bytes, what: str) -> Any:
    """What a .npy file holds. `head` is its start, and `what` names it in messages."""
    stream = io.BytesIO(head)
    try:
        shape, fortran, dtype = _read_header(stream)
    except _HEADER_ERRORS:
        raise Malformed(f"the header of {what} is corrupt") from None
    data_start = stream.tell()
    if dtype.kind == "O" and shape == ():
        return _pickled(blob, data_start)
    # Objects, text and times.
    if dtype.kind in "OUSMm":
        return Inert("numpy.ndarray")
    if dtype.name not in DTYPES:
        return Unreadable(
            f"has the dtype {dtype.name}, which is not supported (.npz doesn't record that an array is "
            "bfloat16). Save it as float32, or as safetensors."
        )
    shape = checked_shape(shape)
    strides = None
    if fortran:
        strides = c_strides(shape[::-1])[::-1]
    return StoredTensor(DTYPES[dtype.name], shape, blob, data_start, strides, dtype.byteorder == ">")


def _read_header(stream: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    # NumPy warns of headers that Python 2 wrote.
    with warnings.catch_warnings(action="ignore"):
        if npy_format.read_magic(stream) == (1, 0):
            return npy_format.read_array_header_1_0(stream)
        return npy_format.read_array_header_2_0(stream)


def _pickled(blob: Blob, start: int) -> Any:
    """np.save of a dict pickles it as the one element of an array. Its arrays are held in memory."""
    if blob.size > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of pickle")
    array = TorchUnpickler(None).load(blob.read_bytes(0, blob.size), start)[0]
    match getattr(array, "state", None):
        case (_, _, _, _, [element]):
            return element
    return array
