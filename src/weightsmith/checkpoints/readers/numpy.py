"""NumPy's .npz archives and .npy files. Arrays of text and of objects stay inert."""

import io
import tokenize
import warnings
from typing import Any

from numpy.lib import format as npy_format

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob, FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import Inert, Unreadable
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.views import StoredTensor, c_strides, checked_shape
from weightsmith.tensors.dtypes import DTYPES

# NumPy refuses a header of more than 10,000 bytes.
_LONGEST_HEADER = 10_240


def read_npz(archive: Archive) -> Checkpoint:
    tree = {
        name.removesuffix(".npy"): _array(member, member.head(_LONGEST_HEADER), repr(name))
        for name, member in archive.members.items()
    }
    return Checkpoint(archive.file.path, "npz", (archive.file.path,), tree)


def read_npy(file: SourceFile) -> Checkpoint:
    head = file.read_bytes(0, min(file.size, _LONGEST_HEADER))
    return Checkpoint(file.path, "npy", (file.path,), _array(FileBlob(file, 0, file.size), head, "its array"))


def _array(blob: Blob, head: bytes, what: str) -> Any:
    stream = io.BytesIO(head)
    try:
        # NumPy warns of headers that Python 2 wrote.
        with warnings.catch_warnings(action="ignore"):
            short = npy_format.read_magic(stream) == (1, 0)
            read_header = npy_format.read_array_header_1_0 if short else npy_format.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        tokenize.TokenError,
        RecursionError,
        MemoryError,
    ):
        raise Malformed(f"the header of {what} is corrupt") from None
    if dtype.kind == "O" and shape == ():
        return _pickled(blob, stream.tell())
    if dtype.kind in "OUSMm":
        return Inert("numpy.ndarray")
    if dtype.name not in DTYPES:
        return Unreadable(
            f"has the dtype {dtype.name}, which is not supported (.npz doesn't record that an array is "
            "bfloat16). Save it as float32, or as safetensors."
        )
    shape = checked_shape(shape)
    strides = c_strides(shape[::-1])[::-1] if fortran else None
    return StoredTensor(DTYPES[dtype.name], shape, blob, stream.tell(), strides, dtype.byteorder == ">")


def _pickled(blob: Blob, start: int) -> Any:
    """np.save of a dict pickles it as the one element of an array. Its arrays are held in memory."""
    if blob.size > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of pickle")
    array = TorchUnpickler(None).load(blob.read_bytes(0, blob.size), start)[0]
    match getattr(array, "state", None):
        case (_, _, _, _, [element]):
            return element
    return array
