"""safetensors files, including our sparse container, which is one."""

import math
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json
from weightsmith.checkpoints.sparse.decode import decode_sparse, is_sparse
from weightsmith.checkpoints.tree import Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import Tensor

_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}


def read_safetensors(file: SourceFile) -> Checkpoint:
    """A checkpoint of the file's tensors. Those of a sparse file are made dense as they are read."""
    path = file.path
    stored, metadata = _stored_tensors(file)
    if not is_sparse(metadata):
        return Checkpoint(path, "safetensors", (path,), stored, metadata=metadata)
    tensors = {name: tensor for name, tensor in stored.items() if isinstance(tensor, Tensor)}
    if len(tensors) < len(stored):
        raise Malformed("one of its tensors has an unknown dtype")
    return Checkpoint(path, "sparse", (path,), decode_sparse(tensors, metadata, path), metadata=metadata)


def _stored_tensors(file: SourceFile) -> tuple[dict[str, Tensor | Unreadable], dict[str, str]]:
    """The tensors in the header's order, and the metadata."""
    length = int.from_bytes(file.read_bytes(0, 8), "little")
    if length > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of safetensors header")
    header = parse_json(file.read_bytes(8, length), "its safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Malformed("its metadata is not a mapping of text to text")
    if len(header) > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    data = FileBlob(file, 8 + length, file.size - 8 - length)
    tensors = {name: _tensor(name, entry, data) for name, entry in header.items()}
    _require_exact_cover(header, data.size)
    return tensors, metadata


def _tensor(name: str, entry: Any, data: FileBlob) -> Tensor | Unreadable:
    try:
        code = entry["dtype"]
        shape = checked_shape(entry["shape"])
        begin, end = checked_shape(entry["data_offsets"])
        dtype = _DTYPES.get(code)
    except (KeyError, TypeError, ValueError):
        raise Malformed(f"the header's entry for {name!r} is corrupt") from None
    if not begin <= end <= data.size:
        raise Malformed(
            f"the offsets of {name!r} ({begin:,} to {end:,}) lie outside the file's {data.size:,} bytes "
            "of data, as in a truncated file"
        )
    if dtype is None:
        return Unreadable(f"has the dtype {code!r:.20}, which is not supported. Save it viewed as uint8.")
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise Malformed(f"{name!r} is {dtype} {list(shape)}, but its offsets span {end - begin:,} bytes")
    return StoredTensor(dtype, shape, data, begin)


def _require_exact_cover(header: dict[str, Any], size: int) -> None:
    """Refuse bytes that are spare or used twice. Without a checksum, they are the only sign of damage."""
    position = 0
    for (begin, end), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        if begin != position:
            raise Malformed(f"the offsets of {name!r} overlap another tensor's, or leave a gap")
        position = end
    if position != size:
        raise Malformed(f"it has {size - position:,} bytes after its last tensor")
