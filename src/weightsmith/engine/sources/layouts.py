"""Which files to download from a URL, for each sort of source. Each class here is a `Layout`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from weightsmith.checkpoints.adapters import ADAPTER_CONFIG, chosen_names
from weightsmith.checkpoints.components import INDEX, component_entries, lists_components
from weightsmith.checkpoints.folders import ADAPTER_WEIGHTS, is_distributed_folder, is_index, variant_entry
from weightsmith.checkpoints.open import checkpoint_files, entry_files, needed_beside, open_checkpoint
from weightsmith.checkpoints.tree import tensors_in
from weightsmith.errors import DamagedError, WeightsmithError
from weightsmith.tensors.tensor import Tensor


class CheckpointLayout:
    """A checkpoint: one file, an index with its shards, the files of several ranks, or of its components."""

    def __init__(self, variant: str | None = None) -> None:
        self.name = f"variant {variant}" if variant else ""
        self._variant = variant
        self._names: list[str] = []

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        if lists_components(names):
            # Only the index tells which subfolders belong to the model.
            self._names = names
            return [INDEX]
        if self._variant:
            return [variant_entry(folder, [name for name in names if "/" not in name], self._variant)]
        # Empty local files stand in for the remote ones, so that the rules for a local folder can choose
        # among them.
        for name in names:
            top, slash, _ = name.partition("/")
            if slash:
                (folder / top).mkdir(exist_ok=True)
            else:
                (folder / top).touch()
        files = checkpoint_files(folder) if is_distributed_folder(folder) else entry_files(folder)
        return [file.relative_to(folder).as_posix() for file in files]

    def companions(self, file: Path) -> list[str]:
        if file.name == INDEX and self._names:
            return list(component_entries(file.parent, self._variant, self._names_in).values())
        return _other_files_of(file)

    def verify(self, path: Path) -> None:
        _read_every_tensor(path, self._variant)

    def _names_in(self, subfolder: str) -> list[str]:
        return [name.partition("/")[2] for name in self._names if name.rpartition("/")[0] == subfolder]


class AdapterLayout:
    """A PEFT adapter: its weights and its configuration. Or a diffusion model's LoRA file."""

    name = "adapter"

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        return chosen_names(folder, names)

    def companions(self, file: Path) -> list[str]:
        """peft's configuration. A plain web server lists no folder, so there the URL names the weights."""
        if file.name in ADAPTER_WEIGHTS:
            return [ADAPTER_CONFIG]
        return []

    def verify(self, path: Path) -> None:
        _read_every_tensor(path)


@dataclass(frozen=True)
class ChosenFiles:
    """More than a checkpoint, such as a model's configuration and tokenizer beside it.

    The files land in one folder, and from the Hub they are all of one commit. An index brings its shards.
    """

    # Says what is chosen. Another choice from the same URL needs another name.
    name: str
    # Given the names of all the files, on the Hub with those of subfolders.
    pick: Callable[[list[str]], list[str]]

    def choose(self, folder: Path, names: list[str]) -> list[str]:
        return self.pick(names)

    def companions(self, file: Path) -> list[str]:
        if is_index(file.name):
            return _other_files_of(file)
        return []

    def verify(self, path: Path) -> None:
        _read_every_tensor(path)


def _other_files_of(file: Path) -> list[str]:
    """The shards that an index lists, or the other ranks' files of one rank's."""
    if is_distributed_folder(file.parent):
        return []
    return [other.relative_to(file.parent).as_posix() for other in needed_beside(file)]


def _read_every_tensor(path: Path, variant: str | None = None) -> None:
    """Raise DamagedError if `path` is a checkpoint that can't be read to its end."""
    try:
        for tensor in tensors_in(open_checkpoint(path, variant=variant).tree):
            if isinstance(tensor, Tensor):
                for _ in tensor.chunks():
                    pass
    except DamagedError:
        raise
    except WeightsmithError:
        # The file is not damaged, so downloading it again wouldn't help. A command may still be able to
        # use it.
        return
