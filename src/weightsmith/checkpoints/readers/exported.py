"""The state dict of a program that torch.export.save wrote (.pt2). Its graph is not read."""

from collections.abc import Callable
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import Unreadable
from weightsmith.checkpoints.json_text import parse_json
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import Tensor

# The codes of torch._export.serde.schema.ScalarType.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32",
    35: "uint64",
}  # fmt: skip
_CONFIG = "_weights_config.json"
# Up to torch 2.7, and in 2.8, the state dict is a file of torch.save.
_PICKLED = ("serialized_state_dict.pt", "data/weights/model.pt")


def is_exported(archive: Archive) -> bool:
    return any(f"/{name}".endswith(("/archive_format", f"/{_PICKLED[0]}")) for name in archive.members)


def read_exported(archive: Archive, open_member: Callable[[str], Checkpoint]) -> Checkpoint:
    """An archive of several programs has each one's weights under its name."""
    path = archive.file.path
    configs = [name for name in archive.members if "data/weights/" in name and name.endswith(_CONFIG)]
    if not configs:
        if not (pickled := [name for name in archive.members if name.endswith(_PICKLED)]):
            raise WeightsmithError(
                f"{path} is a torch.export archive whose weights are compiled in, as AOTInductor's are. "
                "Use the checkpoint that it was made from."
            )
        inner = open_member(pickled[0])
        return Checkpoint(path, "pt2", (path,), inner.tree, inner.classes)
    if sum(archive.members[name].size for name in configs) > limits.DESCRIPTION_BYTES:
        raise PastLimit(limits.DESCRIPTION_BYTES, "bytes that describe its weights")
    programs = {name.rpartition("/")[2].removesuffix(_CONFIG): _weights(archive, name) for name in configs}
    return Checkpoint(path, "pt2", (path,), programs if len(programs) > 1 else programs.popitem()[1])


def _weights(archive: Archive, config: str) -> dict[str, Tensor | Unreadable]:
    folder = config.rpartition("/")[0]
    order = folder.removesuffix("data/weights") + "byteorder"
    big_endian = order in archive.members and archive.description(order) == b"big"
    views: dict[tuple[Any, ...], Tensor] = {}

    def tensor(entry: dict[str, Any]) -> Tensor | Unreadable:
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in _DTYPES:
            return Unreadable("is not a plain tensor of a supported dtype. Save the module's state dict.")
        dtype, blob = DTYPES[_DTYPES[meta["dtype"]]], archive.members[f"{folder}/{entry['path_name']}"]
        shape, strides, (offset,) = (
            checked_shape([size["as_int"] for size in sizes])
            for sizes in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
        )
        if len(shape) != len(strides):
            raise ValueError
        made = StoredTensor(dtype, shape, blob, offset * dtype.itemsize, strides, big_endian)
        return views.setdefault((blob, dtype, shape, strides, offset), made)

    try:
        entries = parse_json(archive.description(config), "the description of its weights")["config"]
        if len(entries) > limits.TENSORS:
            raise PastLimit(limits.TENSORS, "tensors")
        return {name: tensor(entry) for name, entry in entries.items()}
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Malformed("the description of its weights is not what torch.export writes") from None
