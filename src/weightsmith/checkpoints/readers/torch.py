"""torch.save's zip archives."""

from weightsmith.checkpoints.blobs import Blob
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.readers.zip_archive import Archive
from weightsmith.tensors.dtypes import DType


def torch_folder(archive: Archive) -> str | None:
    """The folder inside the archive that holds the pickle, with its slash."""
    folders = [name.removesuffix("data.pkl") for name in archive.members if name.endswith("data.pkl")]
    folders = [folder for folder in folders if folder[-1:] in ("", "/")]
    return folders[0] if len(folders) == 1 else None


def read_torch_zip(archive: Archive, folder: str) -> Checkpoint:
    members = archive.members

    def blob_for(key: str, count: int, dtype: DType) -> Blob:
        member = members.get(f"{folder}data/{key}")
        if member is None:
            raise Malformed(f"the storage {key[:40]!r} is missing from the archive")
        if member.size < count * dtype.itemsize:
            raise Malformed(f"the storage {key[:40]!r} is shorter than its pickle says")
        return member

    big_endian = f"{folder}byteorder" in members and archive.description(f"{folder}byteorder") == b"big"
    unpickler = TorchUnpickler(blob_for, big_endian)
    tree, _ = unpickler.load(archive.description(f"{folder}data.pkl"))
    container = "torch"
    if f"{folder}constants.pkl" in members:
        from weightsmith.checkpoints.readers.torchscript import script_state_dict

        container, tree = "torchscript", script_state_dict(tree, archive, folder)
    path = archive.file.path
    return Checkpoint(path, container, (path,), tree, tuple(sorted(unpickler.classes)))
