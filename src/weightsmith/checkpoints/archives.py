"""Chooses the checkpoint among the files of a tar or zip archive, and opens it without unpacking it."""

import dataclasses
import posixpath
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.folders import (
    is_index,
    is_training_state,
    leaves_folder,
    listed_shards,
    metadata_names,
    refuse_named_parts,
    without_alternatives,
)
from weightsmith.checkpoints.limits import Malformed, PastLimit, refusal
from weightsmith.checkpoints.parts.neighbours import Neighbours
from weightsmith.checkpoints.parts.whole import rank_sets, whole_of
from weightsmith.checkpoints.readers.distributed import read_distributed
from weightsmith.checkpoints.readers.shards import read_shards
from weightsmith.checkpoints.search.candidates import holds_weights
from weightsmith.checkpoints.sniff import kind_of
from weightsmith.errors import WeightsmithError, listing, suggestion

_CHECKPOINT_KINDS = ("zip", "legacy", "pickle", "safetensors", "npy")


class NestedArchive(WeightsmithError):
    """An archive was found where only a checkpoint's own file is read."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is an archive inside an archive. Unpack the outer one.")


@dataclasses.dataclass(frozen=True)
class PackedFile:
    """A file in an archive."""

    file: SourceFile
    # Reads its first bytes, which costs less than opening it.
    head: Callable[[], bytes]


class ArchiveMembers:
    """An archive's files by name. `open_file` opens one as a checkpoint, and refuses a further archive."""

    def __init__(
        self, path: Path, members: Mapping[str, PackedFile], open_file: Callable[[SourceFile], Checkpoint]
    ) -> None:
        self._path = path
        self._open_file = open_file
        if len(members) > limits.MEMBERS:
            raise PastLimit(limits.MEMBERS, "files in an archive")
        for name in members:
            if leaves_folder(name):
                raise WeightsmithError(f"{path} is refused: its member {name!r} is not inside its folder")
        self._members = {posixpath.normpath(name): member for name, member in members.items()}

    def open(self, name: str | None) -> Checkpoint:
        """Open the named file or folder, or else the only one that holds weights."""
        names = self._checkpoints_under(posixpath.normpath(name or "."))
        name, checkpoint = self._open_only(names)
        if name in self._members and not is_index(name):
            folder, file = posixpath.split(name)
            checkpoint = whole_of(checkpoint, file, self._neighbours(folder))
        return dataclasses.replace(checkpoint, path=self._path / name, files=(self._path,), member=name)

    def _neighbours(self, folder: str) -> Neighbours:
        def list_names(where: str) -> list[str]:
            prefix = f"{posixpath.normpath(posixpath.join(folder, where))}/".removeprefix("./")
            inside = (name.removeprefix(prefix) for name in self._members if name.startswith(prefix))
            return list(dict.fromkeys(name.partition("/")[0] for name in inside))

        def file(name: str) -> SourceFile:
            member = self._members.get(posixpath.normpath(posixpath.join(folder, name)))
            if member is None:
                raise WeightsmithError(f"{self._path / folder / name} is a folder, where a file should be")
            return member.file

        return Neighbours(self._path / folder, list_names, file, lambda name: self._open_file(file(name)))

    def _checkpoints_under(self, wanted: str) -> list[str]:
        """The checkpoints at or below a name. Raises if there is none."""
        if wanted in self._members:
            return [wanted]
        names = [name for name in self._members if wanted == "." or name.startswith(f"{wanted}/")]
        if not names and wanted != ".":
            hint = suggestion(wanted, list(self._members)[:2000])
            raise WeightsmithError(f"source.member: {self._path} has no {wanted!r}.{hint}")
        if checkpoints := self._checkpoints_among(names):
            return checkpoints
        if {"pickle", "storages", "tensors"} <= self._members.keys():
            raise WeightsmithError(f"{self._path} is from torch 0.1. Load and save it with a later torch.")
        contents = "it has no file"
        if names:
            contents = f"it holds {listing(map(repr, names))}"
        raise WeightsmithError(f"{self._path} is an archive without a checkpoint: {contents}.")

    def _checkpoints_among(self, names: list[str]) -> list[str]:
        """The folders of .distcp files, indexes of shards, single files, and each save's first rank."""
        folders = {posixpath.dirname(name) for name in names if name.endswith(".distcp")}
        indexes = [name for name in names if is_index(name)][: limits.SEARCHED_MEMBERS + 1]
        shards = {_beside(index, shard) for index in indexes for shard in self._weight_map(index).values()}
        files = [
            name
            for name in names
            if name not in shards
            and posixpath.dirname(name) not in folders
            and not is_training_state(posixpath.basename(name))
            and kind_of(self._members[name].head()) in _CHECKPOINT_KINDS
        ]
        by_folder: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, [*indexes, *files]):
            by_folder.setdefault(folder, []).append(name)
        found = [folder or "." for folder in folders]
        for folder, inside in by_folder.items():
            sets = rank_sets(without_alternatives(inside), self._neighbours(folder))
            found += [posixpath.join(folder, first) for first in sets]
        return sorted(found)

    def _open_only(self, names: list[str]) -> tuple[str, Checkpoint]:
        """Open the only one of these checkpoints, or the only one that has weights."""
        if len(names) == 1:
            return names[0], self._open_member(names[0])
        if len(names) > limits.SEARCHED_MEMBERS:
            raise self._cannot_choose("several checkpoints", names)
        with_weights = []
        # Only the first is kept open, since each may take much memory.
        first = None
        for name in names:
            if checkpoint := self._open_if_it_has_weights(name):
                with_weights.append(name)
                first = first or checkpoint
        if first is None:
            raise self._cannot_choose("no weights in any of", names)
        if len(with_weights) > 1:
            steps = {step for name in with_weights for step in name.split("/")}
            refuse_named_parts(self._path, sorted(steps))
            raise self._cannot_choose("several checkpoints", with_weights)
        return with_weights[0], first

    def _cannot_choose(self, what: str, names: list[str]) -> WeightsmithError:
        return WeightsmithError(
            f"{self._path} holds {what}: {listing(map(repr, names), 12)}. "
            "Choose one with source.member, or on the command line with --member."
        )

    def _open_if_it_has_weights(self, name: str) -> Checkpoint | None:
        """A member that is damaged or past a limit may be the one that is meant, so its error is raised."""
        try:
            checkpoint = self._open_member(name)
        except NestedArchive:
            return None
        if any(map(holds_weights, candidates(checkpoint))):
            return checkpoint
        return None

    def _open_member(self, name: str) -> Checkpoint:
        try:
            if name not in self._members:
                return self._open_distributed(name)
            if is_index(name):
                return read_shards(self._path / name, self._weight_map(name), partial(self._open_shard, name))
            return self._open_file(self._members[name].file)
        except Malformed as flaw:
            raise refusal(self._path / name, flaw) from None

    def _open_distributed(self, folder: str) -> Checkpoint:
        files = {
            posixpath.basename(name): member.file
            for name, member in self._members.items()
            if (posixpath.dirname(name) or ".") == folder
        }
        metadata_files = [files[name] for name in metadata_names(self._path / folder, list(files))]
        rank_files = [file for name, file in files.items() if name.endswith(".distcp")]
        return read_distributed(self._path / folder, metadata_files, rank_files)

    def _weight_map(self, index: str) -> dict[str, str]:
        file = self._members[index].file
        return listed_shards(file.path, file.size, lambda: file.read_bytes(0, file.size))

    def _open_shard(self, index: str, shard: str) -> Checkpoint | None:
        member = self._members.get(_beside(index, shard))
        if member is None:
            return None
        return self._open_file(member.file)


def _beside(index: str, shard: str) -> str:
    """The member name of a shard, which its index gives relative to its own folder."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(index), shard))
