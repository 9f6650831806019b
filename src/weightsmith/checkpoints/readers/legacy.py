"""Files from before torch 1.6: five pickles, then each storage after its length. Bare pickles too."""

from collections.abc import Callable
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.pickles.unpickle import EndsEarly, Unpickler
from weightsmith.tensors.dtypes import DType

_FIRST_READ = 1 << 20


def read_legacy(file: SourceFile) -> Checkpoint:
    return _from_enough_of(file, _parse_legacy)


def read_pickle(file: SourceFile) -> Checkpoint:
    """What pickle.dump wrote, as in Detectron's model zoo. Its NumPy arrays are held in memory."""

    def parse(file: SourceFile, head: bytes) -> Checkpoint:
        unpickler = TorchUnpickler(None)
        return _checkpoint(file, "pickle", unpickler.load(head)[0], unpickler)

    return _from_enough_of(file, parse)


def _from_enough_of(file: SourceFile, parse: Callable[[SourceFile, bytes], Checkpoint]) -> Checkpoint:
    """Nothing says where a pickle ends, so try ever longer beginnings of the file."""
    length = _FIRST_READ
    while True:
        length = min(length, file.size, limits.DESCRIPTION_BYTES)
        try:
            return parse(file, file.read_bytes(0, length))
        except EndsEarly as early:
            if length == file.size or early.needed > file.size:
                raise
            if max(length + 1, early.needed) > limits.DESCRIPTION_BYTES:
                raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of pickle") from None
        length *= 8


def _parse_legacy(file: SourceFile, head: bytes) -> Checkpoint:
    blobs: dict[str, FileBlob] = {}
    counts: dict[str, int] = {}

    def blob_for(key: str, count: int, dtype: DType) -> FileBlob:
        counts.setdefault(key, count)
        return blobs.setdefault(key, FileBlob(file, 0, count * dtype.itemsize))

    unpickler = TorchUnpickler(blob_for)
    at = 0
    # A magic number, a version, and facts about the machine. Storages are little-endian whatever they say.
    for _ in range(3):
        _, at = Unpickler().load(head, at)
    tree, at = unpickler.load(head, at)
    keys, at = Unpickler().load(head, at)
    listed = isinstance(keys, list) and all(type(key) in (str, int) for key in keys)
    if not listed or len(keys) != len(blobs) or set(map(str, keys)) != blobs.keys():
        raise Malformed("its list of storages doesn't match its tensors")
    with file.open() as stream:
        for key in map(str, keys):
            if int.from_bytes(file.read(stream, at, 8).data, "little") != counts[key]:
                raise Malformed(f"the length of the storage {key[:40]!r} is not what its pickle says")
            blobs[key].start = at + 8
            at += 8 + blobs[key].size
    if at > file.size:
        raise Malformed(f"it is truncated: it has {file.size:,} of {at:,} bytes")
    return _checkpoint(file, "torch-legacy", tree, unpickler)


def _checkpoint(file: SourceFile, container: str, tree: Any, unpickler: Unpickler) -> Checkpoint:
    return Checkpoint(file.path, container, (file.path,), tree, tuple(sorted(unpickler.classes)))
