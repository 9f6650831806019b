"""The files that torch writes.

- torch.save's zip archives.
- TorchScript archives. Their pickle has every attribute of every module. Which of those are parameters and
  buffers is written at the top of each class in code/, which is read as text.
- The weights of a program that torch.export.save wrote (.pt2). Its graph is not read.
- Files from before torch 1.6: five pickles, then each storage after its length. Bare pickles too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob, FileBlob, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed, PastLimit, parse_json
from weightsmith.checkpoints.pickles.torch_objects import QUANTIZED, TorchUnpickler
from weightsmith.checkpoints.pickles.unpickle import EndsEarly, Unpickler
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.tree import Inert, Unreadable, holds_tensors, is_tensor, joined
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES, DType
from weightsmith.tensors.tensor import Tensor

# The start of a module's class in TorchScript code, with its name, its parameters and its buffers.
_MODULE_CLASS = re.compile(
    r"^class (\w+)\(Module\):\r?\n(?:  __parameters__ = \[(.*)\]\r?\n)?(?:  __buffers__ = \[(.*)\])?",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"([^"]*)"')
_CUSTOM_STATE = "has its own __getstate__, which hides its tensors' names. Save its state dict instead."

# The codes of torch._export.serde.schema.ScalarType.
_PT2_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32",
    35: "uint64",
}  # fmt: skip
_PT2_CONFIG = "_weights_config.json"
# Up to torch 2.7, and in 2.8, the state dict is a file of torch.save.
_PT2_PICKLES = ("serialized_state_dict.pt", "data/weights/model.pt")

# How much of a legacy file is read at first, in the hope that its pickles end there.
_FIRST_READ = 1 << 20


def torch_folder(archive: Archive) -> str | None:
    """The folder inside the archive that holds data.pkl, with its slash. None unless there is exactly one."""
    pickles = [name for name in archive.members if name.endswith("/data.pkl") or name == "data.pkl"]
    if len(pickles) != 1:
        return None
    return pickles[0].removesuffix("data.pkl")


def read_torch_zip(archive: Archive, folder: str) -> Checkpoint:
    """Read an archive of torch.save or torch.jit.save. `folder` is what `torch_folder` returns."""
    members = archive.members

    def blob_for(key: str, count: int, dtype: DType) -> Blob:
        member = members.get(f"{folder}data/{key}")
        if member is None:
            raise Malformed(f"the storage {key[:40]!r} is missing from the archive")
        if member.size < count * dtype.itemsize:
            raise Malformed(f"the storage {key[:40]!r} is shorter than its pickle says")
        return member

    unpickler = TorchUnpickler(blob_for, _is_big_endian(archive, folder))
    tree, _ = unpickler.load(archive.description(f"{folder}data.pkl"))
    if f"{folder}constants.pkl" in members:
        return _checkpoint(archive.file, "torchscript", _script_state_dict(tree, archive, folder), unpickler)
    return _checkpoint(archive.file, "torch", tree, unpickler)


def is_exported(archive: Archive) -> bool:
    """Whether torch.export.save wrote this archive."""
    return any(f"/{name}".endswith(("/archive_format", f"/{_PT2_PICKLES[0]}")) for name in archive.members)


def read_exported(archive: Archive, open_member: Callable[[str], Checkpoint]) -> Checkpoint:
    """Read a .pt2 archive's weights. One with several programs has each one's weights under its name."""
    path = archive.file.path
    configs = [name for name in archive.members if "data/weights/" in name and name.endswith(_PT2_CONFIG)]
    if not configs:
        pickles = [name for name in archive.members if name.endswith(_PT2_PICKLES)]
        if not pickles:
            raise WeightsmithError(
                f"{path} is a torch.export archive whose weights are compiled in, as AOTInductor's are. "
                "Use the checkpoint that it was made from."
            )
        inner = open_member(pickles[0])
        return Checkpoint(path, "pt2", (path,), inner.tree, inner.classes)
    if sum(archive.members[name].size for name in configs) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes that describe its weights")
    programs = {}
    for config in configs:
        program = config.rpartition("/")[2].removesuffix(_PT2_CONFIG)
        programs[program] = _exported_weights(archive, config)
    if len(programs) > 1:
        return Checkpoint(path, "pt2", (path,), programs)
    [weights] = programs.values()
    return Checkpoint(path, "pt2", (path,), weights)


def read_legacy(file: SourceFile) -> Checkpoint:
    """Read a file in torch.save's format from before torch 1.6."""
    return _parse_with_enough_bytes(file, _parse_legacy)


def read_pickle(file: SourceFile) -> Checkpoint:
    """Read what pickle.dump wrote, as in Detectron's model zoo. Its NumPy arrays are held in memory."""
    return _parse_with_enough_bytes(file, _parse_pickle)


def _checkpoint(file: SourceFile, container: str, tree: Any, unpickler: Unpickler) -> Checkpoint:
    return Checkpoint(file.path, container, (file.path,), tree, tuple(sorted(unpickler.classes)))


def _is_big_endian(archive: Archive, folder: str) -> bool:
    name = f"{folder}byteorder"
    return name in archive.members and archive.description(name) == b"big"


@dataclass(frozen=True)
class _ModuleClass:
    """The names that a TorchScript module's class declares."""

    parameters: list[str]
    # Before torch 1.6 they were not listed, and were all the other tensors.
    buffers: list[str] | None


def _script_state_dict(root: Any, archive: Archive, folder: str) -> dict[str, Any]:
    """The parameters and buffers of a TorchScript module, by their dotted names."""
    classes = _module_classes(archive, f"{folder}code/")
    if not isinstance(root, Inert) or root.kind not in classes:
        raise Malformed("its code doesn't define its module's class")
    walker = _ScriptWalker(classes)
    walker.add(root, "", 0)
    tensors = walker.tensors
    if f"{folder}extra/signature.json" in archive.members:
        # `format: torchscript` empties the tensors that its graph doesn't use.
        tensors = {
            name: tensor for name, tensor in tensors.items() if isinstance(tensor, Unreadable) or tensor.size
        }
    if not tensors and any(name.startswith(f"{folder}constants/") for name in archive.members):
        raise WeightsmithError(
            f"{archive.file.path} is frozen TorchScript: its weights became constants without names. "
            "Save the module without torch.jit.freeze, or save its state dict."
        )
    return tensors


class _ScriptWalker:
    """Collects the tensors of a pickled TorchScript module and its submodules, within the limits."""

    def __init__(self, classes: dict[str, _ModuleClass]) -> None:
        self.tensors: dict[str, Tensor | Unreadable] = {}
        self._classes = classes
        self._visited = 0

    def add(self, module: Inert, prefix: str, depth: int) -> None:
        attributes = module.attributes
        declared = self._classes[module.kind]
        self._visited += 1 + len(attributes) + len(declared.parameters) + len(declared.buffers or ())
        if depth > limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        if self._visited > limits.CONTAINERS:
            raise PastLimit(limits.CONTAINERS, "pickled objects")
        if not attributes and holds_tensors(module.state):
            reason = QUANTIZED if ".quantized." in module.kind else _CUSTOM_STATE
            self.tensors[prefix] = Unreadable(reason)
        buffers = list(attributes) if declared.buffers is None else declared.buffers
        for name in declared.parameters + buffers:
            if isinstance(name, str) and is_tensor(attributes.get(name)):
                self.tensors[joined(prefix, ".", name)] = attributes[name]
        for name, value in attributes.items():
            if not (isinstance(name, str) and isinstance(value, Inert)):
                continue
            if value.kind in self._classes:
                self.add(value, joined(prefix, ".", name), depth + 1)
            elif value.kind.startswith("__torch__.torch.classes.quantized."):
                self.tensors[joined(prefix, ".", name)] = Unreadable(QUANTIZED)


def _module_classes(archive: Archive, code: str) -> dict[str, _ModuleClass]:
    """The module classes that the files in the folder `code` define, by their dotted names."""
    names = [name for name in archive.members if name.startswith(code) and name.endswith(".py")]
    if sum(archive.members[name].size for name in names) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes of TorchScript code")
    classes = {}
    for name in names:
        package = name.removeprefix(code).removesuffix(".py").replace("/", ".")
        for match in _MODULE_CLASS.finditer(archive.description(name).decode(errors="replace")):
            class_name, parameters, buffers = match.groups()
            if buffers is not None:
                buffers = _QUOTED.findall(buffers)
            classes[f"{package}.{class_name}"] = _ModuleClass(_QUOTED.findall(parameters or ""), buffers)
    return classes


def _exported_weights(archive: Archive, config: str) -> dict[str, Tensor | Unreadable]:
    """The tensors that the member `config` describes. Equal views of one storage are one object."""
    folder = config.rpartition("/")[0]
    big_endian = _is_big_endian(archive, folder.removesuffix("data/weights"))
    views: dict[tuple[Any, ...], Tensor] = {}

    def tensor(entry: dict[str, Any]) -> Tensor | Unreadable:
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in _PT2_DTYPES:
            return Unreadable("is not a plain tensor of a supported dtype. Save the module's state dict.")
        dtype = DTYPES[_PT2_DTYPES[meta["dtype"]]]
        blob = archive.members[f"{folder}/{entry['path_name']}"]
        shape = _exported_sizes(meta["sizes"])
        strides = _exported_sizes(meta["strides"])
        [offset] = _exported_sizes([meta["storage_offset"]])
        if len(shape) != len(strides):
            raise ValueError
        stored = StoredTensor(dtype, shape, blob, offset * dtype.itemsize, strides, big_endian)
        return views.setdefault((blob, dtype, shape, strides, offset), stored)

    try:
        entries = parse_json(archive.description(config), "the description of its weights")["config"]
        if len(entries) > limits.TENSORS:
            raise PastLimit(limits.TENSORS, "tensors")
        return {name: tensor(entry) for name, entry in entries.items()}
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Malformed("the description of its weights is not what torch.export writes") from None


def _exported_sizes(sizes: Any) -> tuple[int, ...]:
    return checked_shape([size["as_int"] for size in sizes])


def _parse_with_enough_bytes(
    file: SourceFile, parse: Callable[[SourceFile, bytes], Checkpoint]
) -> Checkpoint:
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
        # Where the blob starts is known only after the pickles, and is set below.
        return blobs.setdefault(key, FileBlob(file, 0, count * dtype.itemsize))

    unpickler = TorchUnpickler(blob_for)
    at = 0
    # A magic number, a version, and facts about the machine. Storages are little-endian whatever they say.
    for _ in range(3):
        _, at = Unpickler().load(head, at)
    tree, at = unpickler.load(head, at)
    keys, at = Unpickler().load(head, at)
    is_list_of_keys = isinstance(keys, list) and all(type(key) in (str, int) for key in keys)
    if not is_list_of_keys or len(keys) != len(blobs) or set(map(str, keys)) != blobs.keys():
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


def _parse_pickle(file: SourceFile, head: bytes) -> Checkpoint:
    unpickler = TorchUnpickler(None)
    tree, _ = unpickler.load(head)
    return _checkpoint(file, "pickle", tree, unpickler)
