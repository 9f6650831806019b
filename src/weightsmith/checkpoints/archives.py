"""Which of an archive's files is the checkpoint, and opening it where it lies."""

import dataclasses
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import candidates
from weightsmith.checkpoints.folders import description_names, is_training_state, leaves_folder, listed_shards
from weightsmith.checkpoints.limits import Malformed, PastLimit, refusal
from weightsmith.checkpoints.readers.distributed import read_distributed
from weightsmith.checkpoints.readers.shards import read_shards
from weightsmith.checkpoints.search.candidates import holds_weights
from weightsmith.checkpoints.shard_files import INDEX_SUFFIX
from weightsmith.checkpoints.sniff import kind_of
from weightsmith.errors import WeightsmithError, listing, suggestion


@dataclasses.dataclass(frozen=True)
class Packed:
    file: SourceFile
    # Its first bytes, which cost less than opening it.
    head: Callable[[], bytes]


class Members:
    """`open_file` opens one checkpoint's file, and refuses a further archive."""

    def __init__(
        self, path: Path, members: Mapping[str, Packed], open_file: Callable[[SourceFile], Checkpoint]
    ) -> None:
        self._path, self._open_file = path, open_file
        if len(members) > limits.MEMBERS:
            raise PastLimit(limits.MEMBERS, "files in an archive")
        for name in members:
            if leaves_folder(name):
                raise WeightsmithError(f"{path} is refused: its member {name!r} is not inside its folder")
        self._members = {posixpath.normpath(name): member for name, member in members.items()}

    def open(self, name: str | None) -> Checkpoint:
        """The named file or folder, or else the only one that holds weights."""
        name, checkpoint = self._only(self._under(posixpath.normpath(name or ".")))
        return dataclasses.replace(checkpoint, path=self._path / name, files=(self._path,), member=name)

    def _under(self, wanted: str) -> list[str]:
        """The checkpoints at or below a name: files, indexes of shards, and folders of .distcp files."""
        if wanted in self._members:
            return [wanted]
        names = [name for name in self._members if wanted == "." or name.startswith(f"{wanted}/")]
        if not names and wanted != ".":
            hint = suggestion(wanted, list(self._members)[:2000])
            raise WeightsmithError(f"source.member: {self._path} has no {wanted!r}.{hint}")
        folders = {posixpath.dirname(name) for name in names if name.endswith(".distcp")}
        indexes = [name for name in names if name.endswith(INDEX_SUFFIX)][: limits.SEARCHED_MEMBERS + 1]
        shards = {self._beside(index, shard) for index in indexes for shard in self._shards(index).values()}
        files = [
            name
            for name in names
            if name not in shards
            and posixpath.dirname(name) not in folders
            and not is_training_state(posixpath.basename(name))
            and kind_of(self._members[name].head()) in ("zip", "legacy", "pickle", "safetensors", "npy")
        ]
        if found := sorted([*(folder or "." for folder in folders), *indexes, *files]):
            return found
        if {"pickle", "storages", "tensors"} <= self._members.keys():
            raise WeightsmithError(f"{self._path} is from torch 0.1. Load and save it with a later torch.")
        holds = f"it holds {listing(map(repr, names))}" if names else "it has no file"
        raise WeightsmithError(f"{self._path} is an archive without a checkpoint: {holds}.")

    def _only(self, names: list[str]) -> tuple[str, Checkpoint]:
        if len(names) == 1:
            return names[0], self._opened(names[0])
        fitting, first = names, None
        if len(names) <= limits.SEARCHED_MEMBERS:
            fitting = []
            for name in names:
                checkpoint = self._with_weights(name)
                if checkpoint:
                    fitting.append(name)
                    first = first or checkpoint
        if first and len(fitting) == 1:
            return fitting[0], first
        what = "several checkpoints" if fitting else "no weights in any of"
        raise WeightsmithError(
            f"{self._path} holds {what}: {listing(map(repr, fitting or names), 12)}. "
            "Choose one with source.member, or for inspect with --member."
        )

    def _with_weights(self, name: str) -> Checkpoint | None:
        """One that is damaged or past a limit may be the one that is meant, so that is an error."""
        try:
            checkpoint = self._opened(name)
        except NestedArchive:
            return None
        groups = candidates(checkpoint)
        return checkpoint if any(holds_weights(group) for group in groups) else None

    def _opened(self, name: str) -> Checkpoint:
        try:
            if name not in self._members:
                inside = {
                    posixpath.basename(each): member.file
                    for each, member in self._members.items()
                    if (posixpath.dirname(each) or ".") == name
                }
                described = description_names(self._path / name, list(inside))
                ranks = [file for each, file in inside.items() if each.endswith(".distcp")]
                return read_distributed(self._path / name, [inside[each] for each in described], ranks)
            if name.endswith(INDEX_SUFFIX):
                return read_shards(
                    self._path / name, self._shards(name), lambda shard: self._shard(name, shard)
                )
            return self._open_file(self._members[name].file)
        except Malformed as flaw:
            raise refusal(self._path / name, flaw) from None

    def _shards(self, index: str) -> dict[str, str]:
        file = self._members[index].file
        return listed_shards(file.path, file.size, lambda: file.read_bytes(0, file.size))

    def _shard(self, index: str, shard: str) -> Checkpoint | None:
        member = self._members.get(self._beside(index, shard))
        return self._open_file(member.file) if member else None

    def _beside(self, index: str, shard: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(index), shard))


class NestedArchive(WeightsmithError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is an archive inside an archive. Unpack the outer one.")
