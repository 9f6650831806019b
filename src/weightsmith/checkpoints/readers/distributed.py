"""torch.distributed.checkpoint folders.

`.metadata` is a pickle that cuts each tensor into chunks. Each chunk is a whole torch.save archive, at some
offset in a rank's .distcp file, and is opened only when its tensor is read. Ranks that saved without
collectives each have a description of their own, `__RANK.metadata`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import Unreadable
from weightsmith.checkpoints.limits import Malformed, PastLimit, refusal
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.readers.torch import read_torch_zip, torch_folder
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.views import StoredTensor, boxes, checked_shape
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES, DType
from weightsmith.tensors.tensor import CHUNK, Array, Tensor, rechunk


@dataclass(frozen=True, slots=True)
class _Record:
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
            if (folder := torch_folder(archive)) is None:
                raise Malformed(f"the archive at byte {self.start:,} has no pickle")
            return read_torch_zip(archive, folder)
        except Malformed as flaw:
            raise refusal(self.file.path, flaw) from None


@dataclass(frozen=True, slots=True)
class _Chunk:
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    record: _Record


def read_distributed(folder: Path, descriptions: list[SourceFile], ranks: list[SourceFile]) -> Checkpoint:
    if sum(file.size for file in descriptions) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of pickle")
    classes: set[str] = set()
    described = []
    for file in descriptions:
        unpickler = TorchUnpickler(None)
        described.append(unpickler.load(file.read_bytes(0, file.size))[0])
        classes.update(unpickler.classes)
    try:
        metadata = _joined([each.attributes for each in described])
        tree = _tree(metadata, {file.path.name: file for file in ranks}, classes)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Malformed("its .metadata is not what torch.distributed.checkpoint writes") from None
    paths = tuple(file.path for file in (*descriptions, *ranks))
    return Checkpoint(folder, "distributed", paths, tree, tuple(sorted(classes)))


def _joined(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Each rank describes its own chunks. Of what several ranks saved, the first one's is read."""
    entries: dict[str, Any] = {}
    joined: dict[str, Any] = {"state_dict_metadata": entries, "storage_data": {}, "planner_data": {}}
    for rank in ranks:
        joined["storage_data"] = rank["storage_data"] | joined["storage_data"]
        joined["planner_data"] |= rank.get("planner_data") or {}
        for name, entry in rank["state_dict_metadata"].items():
            first = entries.setdefault(name, entry).attributes
            if first.get("size") != entry.attributes.get("size"):
                raise Malformed(f"its ranks disagree about the shape of {name!r}")
            if "chunks" in first and entries[name] is not entry:
                first["chunks"] = [*entry.attributes["chunks"], *first["chunks"]]
    return joined


def _tree(metadata: dict[str, Any], files: dict[str, SourceFile], classes: set[str]) -> Any:
    entries = metadata["state_dict_metadata"]
    if len(entries) > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    records = {}
    for index, where in metadata["storage_data"].items():
        name, corner = _text(index.attributes["fqn"]), index.attributes.get("offset")
        records[name, checked_shape(corner or ())] = _record(where.attributes, files)
    paths = metadata.get("planner_data") or {}
    tree: dict[Any, Any] = {}
    for name, entry in entries.items():
        if entry.kind.endswith(".BytesStorageMetadata"):
            saved = records[_text(name), ()].open()
            classes.update(saved.classes)
            value = saved.tree
        else:
            value = _tensor(_text(name), entry.attributes, records)
        *parents, leaf = path = paths.get(name, (name,))
        if len(path) > limits.NESTING or not all(type(key) in (str, int) for key in path):
            raise ValueError
        node = tree
        for key in parents:
            node = node.setdefault(key, _Level())
        node[leaf] = value
    return _with_lists(tree)


class _Level(dict[Any, Any]):
    """A dict or a list that torch flattened. Only lists have integers in a path."""


def _with_lists(level: dict[Any, Any]) -> Any:
    made = {key: _with_lists(item) if type(item) is _Level else item for key, item in level.items()}
    is_list = made and made.keys() == set(range(len(made)))
    return [made[index] for index in range(len(made))] if is_list else made


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _record(where: dict[str, Any], files: dict[str, SourceFile]) -> _Record:
    name = _text(where["relative_path"])
    start, size = checked_shape((where["offset"], where["length"]))
    if name not in files:
        raise Malformed(f"the file {name[:200]!r} of one of its ranks is missing")
    if start + size > files[name].size:
        raise Malformed(
            f"{name} is truncated: it has {files[name].size:,} of at least {start + size:,} bytes"
        )
    return _Record(files[name], start, size)


def _tensor(name: str, entry: dict[str, Any], records: dict[Any, _Record]) -> Tensor | Unreadable:
    properties = entry["properties"]
    kind = properties.state[0] if isinstance(properties.state, tuple) else properties.attributes["dtype"]
    dtype_name = kind.name.removeprefix("torch.")
    if dtype_name not in DTYPES:
        return Unreadable(f"has the dtype {dtype_name}, which is not supported. Save it viewed as uint8.")
    shape = checked_shape(entry["size"])
    chunks = {}
    for chunk in entry["chunks"]:
        corner, sizes = checked_shape(chunk.attributes["offsets"]), checked_shape(chunk.attributes["sizes"])
        if 0 in sizes:
            continue
        if any(start + size > whole for start, size, whole in zip(corner, sizes, shape, strict=True)):
            raise Malformed(f"a chunk of {name!r} lies outside the tensor")
        chunks[corner] = _Chunk(corner, sizes, records[name, corner])
    if sum(math.prod(chunk.shape) for chunk in chunks.values()) != math.prod(shape):
        return Unreadable("is not covered by its chunks: some rank didn't save its part. Save it again.")
    if math.prod(shape) > max(limits.UNSTORED_ELEMENTS, sum(each.record.size for each in chunks.values())):
        raise PastLimit(limits.UNSTORED_ELEMENTS, "elements for an expanded tensor")
    return _AssembledTensor(DTYPES[dtype_name], shape, name, list(chunks.values()))


class _AssembledTensor(Tensor):
    __slots__ = ("_chunks", "_name")

    def __init__(self, dtype: DType, shape: tuple[int, ...], name: str, chunks: list[_Chunk]) -> None:
        super().__init__(dtype, shape)
        self._name = name
        self._chunks = sorted(chunks, key=lambda chunk: chunk.corner)

    def chunks(self) -> Iterator[Array]:
        if all(chunk.shape[1:] == self.shape[1:] for chunk in self._chunks):
            return rechunk(self._stacked())
        return rechunk(self._tiled())

    def _stacked(self) -> Iterator[Array]:
        """Chunks of whole rows, as FSDP makes them, simply follow one another."""
        row = 0
        for chunk in self._chunks:
            if chunk.shape:
                if chunk.corner[0] != row:
                    raise self._misfit(chunk, "overlaps another")
                row += chunk.shape[0]
            yield from self._stored(chunk).chunks()

    def _tiled(self) -> Iterator[Array]:
        starts = np.array([chunk.corner for chunk in self._chunks])
        stops = starts + np.array([chunk.shape for chunk in self._chunks])
        opened: dict[int, StoredTensor] = {}
        for box in boxes(self.shape, range(len(self.shape)), 4 * CHUNK):
            low, high = np.array([(along.start, along.stop) for along in box]).T
            block, filled = np.empty(high - low, self.dtype.storage), np.zeros(high - low, bool)
            firsts, lasts = np.maximum(starts, low), np.minimum(stops, high)
            for index in np.flatnonzero((firsts < lasts).all(axis=1)).tolist():
                if index not in opened:
                    opened[index] = self._stored(self._chunks[index])
                where = tuple(map(slice, firsts[index] - low, lasts[index] - low))
                opened[index].read_into(block[where], (firsts[index] - starts[index]).tolist())
                filled[where] = True
            if not filled.all():
                raise self._misfit(self._chunks[0], "overlaps another")
            yield block.reshape(-1)

    def _stored(self, chunk: _Chunk) -> StoredTensor:
        tensor = chunk.record.open().tree
        if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != (self.dtype, chunk.shape):
            raise self._misfit(chunk, "is not what .metadata says")
        return tensor

    def _misfit(self, chunk: _Chunk, how: str) -> WeightsmithError:
        return refusal(chunk.record.file.path.parent, f"a chunk of {self._name!r} {how}")
