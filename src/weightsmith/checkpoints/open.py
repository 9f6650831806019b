"""Opens any checkpoint, by its content. The rarer readers are imported when they are needed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.checkpoints.blobs import InnerFile, SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.components import INDEX, component_entries, has_components, join_components
from weightsmith.checkpoints.folders import (
    distributed_files,
    entry_names,
    is_distributed_folder,
    is_index,
    shard_names,
    variant_entry,
)
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.parts.neighbours import Neighbours
from weightsmith.checkpoints.parts.whole import joined_names, rank_sets, whole_of
from weightsmith.checkpoints.sniff import HEAD_BYTES, kind_of, not_a_checkpoint, sniff
from weightsmith.errors import WeightsmithError
from weightsmith.memory import without_collecting
from weightsmith.tracking.hooks.origins import busy

if TYPE_CHECKING:
    from weightsmith.checkpoints.archives import ArchiveMembers
    from weightsmith.checkpoints.readers.zip_archive import Archive

# Opens the wanted checkpoint among an archive's files.
_Chooser = Callable[["ArchiveMembers"], Checkpoint]


def open_checkpoint(path: Path, member: str | None = None, variant: str | None = None) -> Checkpoint:
    """Open a file, an index of shards, or a folder. Nothing that it names is imported, and no tensor is read.

    `member` chooses the checkpoint in a tar or zip archive. One rank's file brings the other ranks' if it
    says how to join them. Any other part of a model opens with `part` set, and `find_weights` refuses it.
    `variant` chooses among a folder's weights, such as `fp16`.
    """
    with _reading(path):
        checkpoint = _open_path(path, member, variant)
    if member is not None and checkpoint.member is None:
        raise WeightsmithError(
            f"source.member: {path} is a checkpoint itself, not an archive with one inside"
        )
    return checkpoint


def open_file_or_member(path: Path, member: str | None) -> Checkpoint:
    """As `open_checkpoint`, but `member` is ignored unless the path is an archive."""
    with _reading(path):
        return _open_path(path, member)


def checkpoint_files(path: Path, variant: str | None = None) -> list[Path]:
    """Every file that opening `path` would read. Only a file that may be one rank's is opened to find out."""
    with _reading(path):
        if has_components(path):
            entries = component_entries(path, variant).values()
            return [path / INDEX, *(file for entry in entries for file in checkpoint_files(path / entry))]
        if variant:
            path = _variant_in(path, variant)
        if not path.is_dir():
            if sniff(path) == "json":
                return [path, *needed_beside(path)]
            return [path, *filter(Path.exists, needed_beside(path))]
        if is_distributed_folder(path):
            return distributed_files(path)
        if _is_bins(path):
            from weightsmith.checkpoints.bins import bins_files

            return bins_files(path)
        first, *others = entry_files(path)
        return list(dict.fromkeys([*checkpoint_files(first), *others]))


def indexed_by(file: Path) -> Path | None:
    """If this file is the index of a checkpoint that has several files, the path that opens them."""
    from weightsmith.checkpoints.bins import INDEX_FILE

    if is_index(file.name):
        return file
    if file.name == INDEX_FILE and _is_bins(file.parent):
        return file.parent
    return None


def entry_files(folder: Path) -> list[Path]:
    """The folder's one checkpoint: a file, an index of shards, or the files of several ranks."""
    return [folder / name for name in entry_names(folder, partial(rank_sets, neighbours=_on_disk(folder)))]


def needed_beside(file: Path) -> list[Path]:
    """The shards that an index lists, or the other ranks' files of one rank's. They may be missing."""
    with _reading(file):
        if sniff(file) == "json":
            return [file.parent / name for name in dict.fromkeys(shard_names(file).values())]
        names = joined_names(file.name, _on_disk(file.parent))
        return [file.parent / name for name in names if name != file.name]


def _on_disk(folder: Path) -> Neighbours:
    def list_names(where: str) -> list[str]:
        try:
            # A user's code that loads a checkpoint must not come to depend on all the names beside it.
            with busy:
                return os.listdir(folder / where)
        except PermissionError:
            # A file can be readable in a folder that can't be listed.
            return []

    def open_file(name: str) -> Checkpoint:
        return _open_file(_unpacked(folder / name))

    return Neighbours(folder, list_names, lambda name: _regular_file(folder / name), open_file)


def _regular_file(path: Path) -> SourceFile:
    if not path.is_file():
        raise WeightsmithError(f"{path} is not a regular file, or is a link to one that is missing")
    return SourceFile(path)


def _unpacked(path: Path) -> SourceFile:
    """The file, or its content if it is compressed."""
    with _reading(path):
        if sniff(path) != "compressed":
            return SourceFile(path)
        from weightsmith.checkpoints.readers.tar_archive import decompressed

        return decompressed(SourceFile(path))


def _is_bins(folder: Path) -> bool:
    if not (folder / "index.json").is_file():
        return False
    from weightsmith.checkpoints.bins import is_bins_folder

    return is_bins_folder(folder)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn flaws and failed reads into errors that name the file."""
    try:
        # Python's garbage collector would double the time, by scanning the growing tree.
        with without_collecting():
            yield
    except Malformed as flaw:
        raise refusal(path, flaw) from None
    except OSError as error:
        raise WeightsmithError(f"{error.filename or path} can't be read: {error.strerror}") from None


def _open_folder(folder: Path) -> Checkpoint:
    if is_distributed_folder(folder):
        from weightsmith.checkpoints.readers.distributed import read_distributed

        files = [SourceFile(path) for path in distributed_files(folder)]
        rank_files = [file for file in files if file.path.suffix == ".distcp"]
        metadata_files = files[: -len(rank_files)]
        return read_distributed(folder, metadata_files, rank_files)
    if _is_bins(folder):
        from weightsmith.checkpoints.bins import open_bins

        return open_bins(folder)
    return open_checkpoint(entry_files(folder)[0])


def _variant_in(folder: Path, variant: str) -> Path:
    if not folder.is_dir():
        raise WeightsmithError(f"source.variant chooses among a folder's files, and {folder} is a file")
    return folder / variant_entry(folder, os.listdir(folder), variant)


def _open_path(path: Path, member: str | None, variant: str | None = None) -> Checkpoint:
    if has_components(path):
        entries = component_entries(path, variant)
        return join_components(path, {name: open_checkpoint(path / entry) for name, entry in entries.items()})
    if variant:
        path = _variant_in(path, variant)
    if path.is_dir():
        return _open_folder(path)
    if path.name.endswith((".distcp", ".metadata")) and is_distributed_folder(path.parent):
        raise WeightsmithError(f"{path} is one part of a distributed checkpoint. Give its folder.")
    if sniff(path) == "json":
        from weightsmith.checkpoints.readers.shards import read_shards

        return read_shards(path, shard_names(path), lambda name: _open_shard(path.parent / name))
    checkpoint = _open_file(_unpacked(path), lambda members: members.open(member))
    if checkpoint.member is not None:
        return checkpoint
    return whole_of(checkpoint, path.name, _on_disk(path.parent))


def _open_shard(path: Path) -> Checkpoint | None:
    if not path.is_file():
        return None
    return _open_file(SourceFile(path))


def _open_file(file: SourceFile, choose: _Chooser | None = None) -> Checkpoint:
    """Open one file with the reader for its kind. Without `choose`, an archive of other files is refused."""
    path = file.path
    with _reading(path):
        head = _head(file)
        kind = kind_of(head)
        if kind == "safetensors":
            from weightsmith.checkpoints.readers.safetensors import read_safetensors

            return read_safetensors(file)
        if kind == "zip":
            return _open_zip(file, choose)
        if kind == "legacy":
            from weightsmith.checkpoints.readers.torch import read_legacy

            return read_legacy(file)
        if kind == "pickle":
            from weightsmith.checkpoints.readers.torch import read_pickle

            return read_pickle(file)
        if kind == "npy":
            from weightsmith.checkpoints.readers.numpy import read_npy

            return read_npy(file)
        if kind == "gguf":
            from weightsmith.checkpoints.readers.gguf import read_gguf

            return read_gguf(file)
        if kind in ("tar", "compressed"):
            from weightsmith.checkpoints.archives import ArchiveMembers, NestedArchive, PackedFile
            from weightsmith.checkpoints.readers.tar_archive import tar_members

            if choose is None or kind == "compressed":
                raise NestedArchive(path)
            packed = {
                name: PackedFile(inner, partial(_head, inner)) for name, inner in tar_members(file).items()
            }
            return choose(ArchiveMembers(path, packed, _open_file))
    if kind == "onnx":
        raise WeightsmithError(
            f"{path} is an ONNX model, not a checkpoint. Use the one it was exported from."
        )
    if kind == "json":
        raise WeightsmithError(f"{path} is JSON, where a shard should be. Download it again.")
    raise not_a_checkpoint(path, head)


def _head(file: SourceFile) -> bytes:
    return file.read_bytes(0, min(file.size, HEAD_BYTES))


def _open_zip(file: SourceFile, choose: _Chooser | None) -> Checkpoint:
    """A zip file is torch.save's, NumPy's or torch.export's, or else an archive of other files."""
    from weightsmith.checkpoints.readers.torch import is_exported, read_exported, read_torch_zip, torch_folder
    from weightsmith.checkpoints.readers.zip_archive import Archive

    archive = Archive(file)
    folder = torch_folder(archive)
    if folder is not None:
        return read_torch_zip(archive, folder)
    if all(name.endswith(".npy") for name in archive.members):
        from weightsmith.checkpoints.readers.numpy import read_npz

        return read_npz(archive)
    if is_exported(archive):
        # The file inside must be torch.save's own, or archives could nest without end.
        return read_exported(archive, lambda name: _open_torch_zip(_zipped_file(archive, name)))
    from weightsmith.checkpoints.archives import ArchiveMembers, NestedArchive, PackedFile

    if choose is None:
        raise NestedArchive(file.path)
    packed = {
        name: PackedFile(_zipped_file(archive, name), partial(member.head, HEAD_BYTES))
        for name, member in archive.members.items()
    }
    return choose(ArchiveMembers(file.path, packed, _open_file))


def _zipped_file(archive: "Archive", name: str) -> InnerFile:
    member = archive.members[name]
    return InnerFile(Path(f"{archive.file.path}/{name}"), member.size, member.reader)


def _open_torch_zip(file: SourceFile) -> Checkpoint:
    from weightsmith.checkpoints.readers.torch import read_torch_zip, torch_folder
    from weightsmith.checkpoints.readers.zip_archive import Archive

    archive = Archive(file)
    folder = torch_folder(archive)
    if folder is None:
        raise Malformed("its state dict is not a file of torch.save")
    return read_torch_zip(archive, folder)
