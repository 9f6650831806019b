"""Opens any checkpoint, by its content. The rarer readers are imported when they are needed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.folders import distributed_files, entry_file, is_distributed_folder, shard_names
from weightsmith.checkpoints.limits import Malformed, refusal
from weightsmith.checkpoints.sniff import sniff
from weightsmith.errors import WeightsmithError, listing


def open_checkpoint(path: Path) -> Checkpoint:
    """A file, an index of shards, or a folder. Nothing that it names is imported, and no tensor is read."""
    with _reading(path):
        if not path.is_dir():
            return _open_entry(path)
        if is_distributed_folder(path):
            from weightsmith.checkpoints.readers.distributed import read_distributed

            return read_distributed(path)
        if _is_bins(path):
            from weightsmith.checkpoints.bins import open_bins

            return open_bins(path)
        return open_checkpoint(entry_file(path))


def checkpoint_files(path: Path) -> list[Path]:
    """Every file that opening `path` would read. No pickle is read to find out."""
    with _reading(path):
        if not path.is_dir():
            shards = shard_names(path).values() if sniff(path) == "json" else ()
            return [path, *(path.parent / name for name in dict.fromkeys(shards))]
        if is_distributed_folder(path):
            return distributed_files(path)
        if _is_bins(path):
            from weightsmith.checkpoints.bins import bins_files

            return bins_files(path)
        return checkpoint_files(entry_file(path))


def _is_bins(folder: Path) -> bool:
    if not (folder / "index.json").is_file():
        return False
    from weightsmith.checkpoints.bins import is_bins_folder

    return is_bins_folder(folder)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    # The collector would search the growing tree for garbage again and again: half the time, and no gain.
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    except Malformed as flaw:
        raise refusal(path, flaw) from None
    except OSError as error:
        raise WeightsmithError(f"{error.filename or path} can't be read: {error.strerror}") from None
    finally:
        if collecting:
            gc.enable()


def _open_entry(path: Path) -> Checkpoint:
    if sniff(path) != "json":
        return _open_file(path)
    from weightsmith.checkpoints.readers.shards import read_shards

    return read_shards(path, _open_file)


def _open_file(path: Path) -> Checkpoint:
    from weightsmith.checkpoints.blobs import SourceFile

    with _reading(path):
        if (path.suffix == ".distcp" or path.name == ".metadata") and is_distributed_folder(path.parent):
            raise WeightsmithError(f"{path} is one part of a distributed checkpoint. Give its folder.")
        kind = sniff(path)
        file = SourceFile(path)
        if kind == "safetensors":
            from weightsmith.checkpoints.readers.safetensors import read_safetensors

            return read_safetensors(file)
        if kind == "zip":
            return _open_zip(path)
        if kind in ("legacy", "pickle"):
            from weightsmith.checkpoints.readers.legacy import read_legacy, read_pickle

            return read_legacy(file) if kind == "legacy" else read_pickle(file)
        if kind == "npy":
            from weightsmith.checkpoints.readers.numpy import read_npy

            return read_npy(file)
    if kind == "onnx":
        raise WeightsmithError(
            f"{path} is an ONNX model, not a checkpoint. Use the one it was exported from."
        )
    raise WeightsmithError(f"{path} is JSON, where a shard should be. Download it again.")


def _open_zip(path: Path) -> Checkpoint:
    from weightsmith.checkpoints.blobs import SourceFile
    from weightsmith.checkpoints.readers.torch import read_torch_zip, torch_folder
    from weightsmith.checkpoints.readers.zip_archive import Archive

    archive = Archive(SourceFile(path))
    if (folder := torch_folder(archive)) is not None:
        return read_torch_zip(archive, folder)
    if all(name.endswith(".npy") for name in archive.members):
        from weightsmith.checkpoints.readers.numpy import read_npz

        return read_npz(archive)
    if any(name.endswith(("/archive_format", "serialized_state_dict.pt")) for name in archive.members):
        raise WeightsmithError(f"{path} is a torch.export archive. Save the module's state dict instead.")
    raise WeightsmithError(
        f"{path} is a zip archive, but not one of torch.save or numpy.savez: it holds "
        f"{listing(map(repr, archive.members))}. Unpack it, and use the checkpoint inside."
    )
