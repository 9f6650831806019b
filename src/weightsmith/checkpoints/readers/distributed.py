"""torch.distributed.checkpoint folders.

`.metadata` is a pickle that cuts each tensor into chunks. Each chunk is a whole torch.save archive, at some
offset in a rank's .distcp file, and is opened only when its tensor is read. Ranks that saved without
collectives each have a metadata file of their own, `__RANK.metadata`.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.assembled import AssembledTensor, Block, fill
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit, refusal
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.readers.torch import read_torch_zip, torch_folder
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.tree import Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES, DType
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True, slots=True)
class _SavedItem:
    """Where a chunk, or a value that is not a tensor, is in a rank's file. Each is a torch.save archive."""

    file: SourceFile
    start: int
    size: int

    def open(self) -> Checkpoint:
        if self.file.read_bytes(self.start, 4) != b"PK\x03\x04":
            raise WeightsmithError(
                f"{self.file.path} has no torch.save archive at byte {self.start:,}: it is corrupt, or was "
                "written with compression or as safetensors. If so, convert the folder with torch's "
                "dcp_to_torch_save."
            )
        try:
            archive = Archive(self.file, self.start, self.size)
            folder = torch_folder(archive)
            if folder is None:
                raise Malformed(f"the archive at byte {self.start:,} has no pickle")
            return read_torch_zip(archive, folder)
        except Malformed as flaw:
            raise refusal(self.file.path, flaw) from None


class _Level(dict[Any, Any]):
    """A dict or a list that torch flattened. Only lists have integers in a path."""


def read_distributed(
    folder: Path, metadata_files: list[SourceFile], rank_files: list[SourceFile]
) -> Checkpoint:
    """The nested state dict that was saved, with each tensor assembled lazily from its chunks."""
    if sum(file.size for file in metadata_files) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of pickle")
    classes: set[str] = set()
    pickled = []
    for file in metadata_files:
        unpickler = TorchUnpickler(None)
        pickled.append(unpickler.load(file.read_bytes(0, file.size))[0])
        classes.update(unpickler.classes)
    try:
        metadata = _merge_ranks([rank.attributes for rank in pickled])
        tree = _build_tree(folder, metadata, {file.path.name: file for file in rank_files}, classes)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Malformed("its .metadata is not what torch.distributed.checkpoint writes") from None
    paths = tuple(file.path for file in (*metadata_files, *rank_files))
    return Checkpoint(folder, "distributed", paths, tree, tuple(sorted(classes)))


def _merge_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """One metadata for all ranks' chunks. Where several ranks saved the same, the first one's is read."""
    entries: dict[str, Any] = {}
    merged: dict[str, Any] = {"state_dict_metadata": entries, "storage_data": {}, "planner_data": {}}
    for rank in ranks:
        merged["storage_data"] = rank["storage_data"] | merged["storage_data"]
        merged["planner_data"] |= rank.get("planner_data") or {}
        for name, entry in rank["state_dict_metadata"].items():
            first = entries.setdefault(name, entry).attributes
            if first.get("size") != entry.attributes.get("size"):
                raise Malformed(f"its ranks disagree about the shape of {name!r}")
            if "chunks" in first and entries[name] is not entry:
                first["chunks"] = [*entry.attributes["chunks"], *first["chunks"]]
    return merged


def _build_tree(
    folder: Path, metadata: dict[str, Any], files: dict[str, SourceFile], classes: set[str]
) -> Any:
    """Undo torch's flattening of the state dict. The classes that its values name are added to `classes`."""
    entries = metadata["state_dict_metadata"]
    if len(entries) > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    items = {}
    for index, storage in metadata["storage_data"].items():
        name = _checked_text(index.attributes["fqn"])
        corner = checked_shape(index.attributes.get("offset") or ())
        items[name, corner] = _saved_item(storage.attributes, files)
    paths = metadata.get("planner_data") or {}
    tree: dict[Any, Any] = {}
    for name, entry in entries.items():
        if entry.kind.endswith(".BytesStorageMetadata"):
            saved = items[_checked_text(name), ()].open()
            classes.update(saved.classes)
            value = saved.tree
        else:
            value = _tensor(folder, _checked_text(name), entry.attributes, items)
        _insert(tree, paths.get(name, (name,)), value)
    return _with_lists(tree)


def _insert(tree: dict[Any, Any], path: Any, value: Any) -> None:
    if len(path) > limits.NESTING or not all(type(key) in (str, int) for key in path):
        raise ValueError
    *parents, leaf = path
    node = tree
    for key in parents:
        node = node.setdefault(key, _Level())
    node[leaf] = value


def _with_lists(level: dict[Any, Any]) -> Any:
    """Turn each level whose keys are 0, 1, 2 and so on back into a list."""
    entries = dict(level)
    for key, value in level.items():
        if type(value) is _Level:
            entries[key] = _with_lists(value)
    positions = range(len(entries))
    if entries and entries.keys() == set(positions):
        return [entries[position] for position in positions]
    return entries


def _checked_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _saved_item(storage: dict[str, Any], files: dict[str, SourceFile]) -> _SavedItem:
    name = _checked_text(storage["relative_path"])
    start, size = checked_shape((storage["offset"], storage["length"]))
    if name not in files:
        raise Malformed(f"the file {name[:200]!r} of one of its ranks is missing")
    if start + size > files[name].size:
        raise Malformed(
            f"{name} is truncated: it has {files[name].size:,} of at least {start + size:,} bytes"
        )
    return _SavedItem(files[name], start, size)


def _tensor(
    folder: Path, name: str, entry: dict[str, Any], items: dict[Any, _SavedItem]
) -> Tensor | Unreadable:
    dtype_name = _torch_dtype(entry["properties"]).name.removeprefix("torch.")
    if dtype_name not in DTYPES:
        return Unreadable(f"has the dtype {dtype_name}, which is not supported. Save it viewed as uint8.")
    shape = checked_shape(entry["size"])
    dtype = DTYPES[dtype_name]
    chunks = {}
    for chunk in entry["chunks"]:
        corner = checked_shape(chunk.attributes["offsets"])
        sizes = checked_shape(chunk.attributes["sizes"])
        if 0 in sizes:
            continue
        if any(start + size > whole for start, size, whole in zip(corner, sizes, shape, strict=True)):
            raise Malformed(f"a chunk of {name!r} lies outside the tensor")
        chunks[corner] = Block(corner, sizes, partial(_open_chunk, items[name, corner], name, dtype, sizes))
    blocks = list(chunks.values())
    if not fill(blocks, shape):
        return Unreadable("is not covered by its chunks: some rank didn't save its part. Save it again.")
    stored_bytes = sum(items[name, corner].size for corner in chunks)
    if math.prod(shape) > max(limits.UNSTORED_ELEMENTS, stored_bytes):
        raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for an expanded tensor")
    return AssembledTensor(dtype, shape, blocks, folder, name)


def _torch_dtype(properties: Any) -> Any:
    """The dtype in a TensorProperties, which is pickled as a tuple or as attributes, by torch's version."""
    if isinstance(properties.state, tuple):
        return properties.state[0]
    return properties.attributes["dtype"]


def _open_chunk(item: _SavedItem, name: str, dtype: DType, shape: tuple[int, ...]) -> StoredTensor:
    tensor = item.open().tree
    if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != (dtype, shape):
        raise refusal(item.file.path.parent, f"a chunk of {name!r} is not what .metadata says")
    return tensor
