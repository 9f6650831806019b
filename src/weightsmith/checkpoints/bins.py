"""A folder with one headerless file for each tensor, and an index.json that says what each holds."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.folders import leaves_folder
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json, refusal
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.errors import WeightsmithError
from weightsmith.progress import counted_map
from weightsmith.storage.flat_names import check_file_names, dashed, file_stem
from weightsmith.tensors.batches import tensor_bytes
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights

INDEX_FILE = "index.json"
FORMAT = "weightsmith.bins"
VERSION = 1


class _IndexedTensor(msgspec.Struct, frozen=True):
    file: str
    tensor: str
    dtype: str
    shape: tuple[int, ...]


def file_name(tensor_name: str) -> str:
    """The name of a tensor's file: `a.b.weight` is `a-b.bin`, and any other `a.b.c` is `a-b.c.bin`."""
    module, dot, leaf = tensor_name.rpartition(".")
    if not dot:
        return f"{file_stem(leaf)}.bin"
    if leaf == "weight":
        return f"{file_stem(module)}.bin"
    return f"{file_stem(module)}.{dashed(leaf)}.bin"


def write_bins(weights: Weights, folder: Path, threads: int | None = None) -> None:
    """Write each tensor's file and the index. Names that would share a file are refused first."""
    entries = [
        _IndexedTensor(file_name(name), name, tensor.dtype.name, tensor.shape)
        for name, tensor in weights.items()
    ]
    check_file_names(
        ((entry.file, entry.tensor) for entry in entries), "Use source.rename, or drop to leave one out."
    )
    folder.mkdir(parents=True, exist_ok=True)

    def write(entry: _IndexedTensor) -> None:
        with PreallocatedFile(folder / entry.file) as file:
            offset = 0
            for data in tensor_bytes(weights[entry.tensor]):
                file.write(offset, data)
                offset += len(data)

    counted_map(write, entries, [tensor.nbytes for tensor in weights.values()], threads)
    (folder / INDEX_FILE).write_bytes(_index_text(entries).encode())


def is_bins_folder(path: Path) -> bool:
    """Whether the folder has our index. It is not parsed here, so that a truncated one counts too."""
    try:
        with open(path / INDEX_FILE, "rb") as file:
            head = file.read(4096)
            # A tool that sorts the keys moves `format` behind `files`.
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            return f'"{FORMAT}"'.encode() in head + file.read()
    except OSError:
        return False


def bins_files(path: Path) -> list[Path]:
    """The index, and each file that it names."""
    with _reading(path):
        return _files(path, _read_index(path))


def open_bins(path: Path) -> Checkpoint:
    """Open the folder as a checkpoint, and check each file's size against the index."""
    with _reading(path):
        entries = _read_index(path)
        tensors = {entry.tensor: _open_tensor(path, entry) for entry in entries}
    return Checkpoint(path, "bins", tuple(_files(path, entries)), tensors)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as flaw:
        raise refusal(folder, flaw) from None
    except OSError as error:
        raise refusal(folder, f"{error.filename} can't be read ({error.strerror})") from None


def _files(folder: Path, entries: list[_IndexedTensor]) -> list[Path]:
    return [folder / INDEX_FILE, *(folder / entry.file for entry in entries)]


def _read_index(folder: Path) -> list[_IndexedTensor]:
    path = folder / INDEX_FILE
    if path.stat().st_size > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes for an index")
    index = parse_json(path.read_bytes(), INDEX_FILE)
    if index.get("version") != VERSION:
        raise WeightsmithError(
            f"{path} has version {index.get('version')}, and this Weightsmith reads version {VERSION}. "
            "Upgrade Weightsmith, or build the folder again."
        )
    try:
        entries = msgspec.convert(index.get("files"), list[_IndexedTensor])
    except msgspec.ValidationError as error:
        raise Malformed(f"{INDEX_FILE} has a wrong list of files ({error})") from None
    if len(entries) > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    if len({entry.tensor for entry in entries}) < len(entries):
        raise Malformed(f"{INDEX_FILE} lists a tensor twice")
    for entry in entries:
        if leaves_folder(entry.file) or "\0" in entry.file:
            raise Malformed(f"{INDEX_FILE} names {entry.file!r}, which is not inside the folder")
    return entries


def _open_tensor(folder: Path, entry: _IndexedTensor) -> Tensor:
    if entry.dtype not in DTYPES:
        raise Malformed(f"'{entry.tensor}' has the unknown dtype '{entry.dtype}'")
    dtype = DTYPES[entry.dtype]
    shape = checked_shape(entry.shape)
    file = SourceFile(folder / entry.file)
    needed = math.prod(shape) * dtype.itemsize
    # The size must be exact. Without a header, a file that is too long is as wrong as a short one.
    if file.size != needed:
        raise Malformed(
            f"{entry.file} has {file.size:,} bytes, "
            f"and '{entry.tensor}' ({dtype} {list(shape)}) takes {needed:,}"
        )
    return StoredTensor(dtype, shape, FileBlob(file, 0, file.size))


def _index_text(entries: list[_IndexedTensor]) -> str:
    """JSON with one line for each tensor."""
    rows = ",\n".join(f"    {json.dumps(msgspec.structs.asdict(entry))}" for entry in entries)
    return f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "files": [\n{rows}\n  ]\n}}\n'
