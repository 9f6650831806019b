"""What `weightsmith convert` may replace, and moving its result into place.

There is no record here, and often no manifest. So naming a destination gives us that checkpoint, with its
shards, provided that it holds only weights. Anything else in the way needs `--force`, and the source is
never replaced.
"""

import filecmp
import os
from pathlib import Path

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.find import top_level_keys
from weightsmith.checkpoints.folders import own_shards, preferred_to, spellings_of
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.roles import is_optimizer, role_of
from weightsmith.checkpoints.tree import children, holds_tensors
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.errors import WeightsmithError, listing
from weightsmith.storage.atomic import sync_contents, sync_path
from weightsmith.storage.ownership import Owned
from weightsmith.storage.paths import files_under

# The containers that hold nothing but tensors and plain data, and so no program or graph.
_WEIGHTS_CONTAINERS = ("torch", "torch-legacy", "safetensors", "sparse", "shards", "npz")


class Destination:
    """The place that `convert` writes to."""

    def __init__(self, main: Path, manifest: Path, sources: list[Path], force: bool) -> None:
        """`main` is the file or folder that a consumer opens, and `sources` are the source's files."""
        self._main = main
        self._folder = main.parent
        self._manifest = manifest
        self._sources = sources
        self._force = force

    def refuse_early(self, is_file: bool) -> None:
        """Refuse what can be seen before any work is done. `is_file` is False if a folder will be written."""
        main = self._main
        self._refuse_source(main)
        if is_file:
            _refuse_other_than_file(main)
        if main.is_file() and main.name not in self._files_in_manifest() and _has_optimizer(main):
            self._require_force(f"{main} holds training state, which would be lost")

    def publish(self, staged: Path) -> None:
        """Move the staged files in, and remove what is left of an earlier result.

        The manifest and the main file describe the other files. They are removed first and moved in last,
        so that old and new files never load together.
        """
        main = self._main.name
        manifest = self._manifest.name
        names = sorted(files_under(staged), key=lambda name: (name == manifest, name == main, name))
        for name in names:
            self._refuse_source(self._folder / name)
        old = self._replaceable_files(staged, names)
        owned = Owned(self._folder, old.__contains__)
        obsolete = sorted(old.difference(names))

        sync_contents(staged)
        owned.remove([manifest])
        if (staged / main).is_dir() and not any(owned.strangers(main)):
            # The folder holds nothing of the user's, so it is swapped whole.
            names = [main, *(name for name in names if not name.startswith(f"{main}/"))]
        elif names[0] != main:
            owned.remove([main, *sorted(old)])
        for name in names:
            owned.move_in(staged / name, name)
        owned.remove(obsolete)
        sync_path(self._folder)

    def _replaceable_files(self, staged: Path, names: list[str]) -> set[str]:
        """The files of an earlier result, and any others in the way of `names` if those may be replaced."""
        new = staged / self._main.name
        old = self._files_in_manifest()
        if new.is_dir():
            old |= self._files_of_old_folder(new)
        else:
            old |= self._files_of_old_checkpoint(new)
        old = {name for name in old if not self._source_at(self._folder / name)}

        owned = Owned(self._folder, old.__contains__)
        strangers = [stranger for name in names for stranger in owned.strangers(name)]
        for name in strangers:
            path = self._folder / name
            is_identical = (
                name in names and path.is_file() and filecmp.cmp(path, staged / name, shallow=False)
            )
            if not is_identical:
                self._require_force(f"{path} is in the way, and nothing shows that convert wrote it")
        return old.union(strangers)

    def _files_in_manifest(self) -> set[str]:
        """A manifest of ours, and the files that it lists, unless others have taken their names since."""
        manifest = read_manifest(self._manifest) if self._manifest.is_file() else None
        if manifest is None:
            return set()
        sizes = {self._folder / file["path"]: file.get("size") for file in manifest["files"]}
        # A manifest that was copied from beside another result lists that one's files.
        if not any(path.is_relative_to(name) for path in sizes for name in spellings_of(self._main)):
            return {self._manifest.name}
        same_size = [path for path, size in sizes.items() if path.is_file() and path.stat().st_size == size]
        return {path.relative_to(self._folder).as_posix() for path in (self._manifest, *same_size)}

    def _files_of_old_folder(self, new: Path) -> set[str]:
        """The files of an earlier result in the destination folder, if it has the container of `new`."""
        if self._main.exists() and not self._main.is_dir():
            raise WeightsmithError(
                f"{self._main} is a file, and this format writes a folder. Choose another name."
            )
        before = _open_if_checkpoint(self._main)
        after = _open_if_checkpoint(new)
        if before is None or after is None or before.container != after.container:
            return set()
        return {file.relative_to(self._folder).as_posix() for file in before.files}

    def _files_of_old_checkpoint(self, new: Path) -> set[str]:
        """The destination, and the files that a loader would open in its place, each with its shards."""
        _refuse_other_than_file(self._main)
        spellings = list(dict.fromkeys([self._main, *spellings_of(self._main)]))
        listed = self._files_in_manifest()
        old: list[Path] = []
        for path in filter(os.path.isfile, [*spellings, *preferred_to(self._main)]):
            if self._source_at(path):
                raise WeightsmithError(
                    f"a loader would open the source {path} in place of {self._main}. Choose another folder."
                )
            if path not in spellings:
                self._require_force(f"a loader would open the older {path} in place of {self._main}")
            elif path.name not in listed and (loss := _describe_loss(path, new)):
                self._require_force(f"{path} {loss}")
            old += [path, *own_shards(path)]
        return {path.name for path in old}

    def _require_force(self, problem: str) -> None:
        if not self._force:
            raise WeightsmithError(f"{problem}. Write somewhere else, or add --force to replace it.")

    def _refuse_source(self, target: Path) -> None:
        if source := self._source_at(target):
            raise WeightsmithError(
                f"writing {target} would overwrite the source {source}. Choose another name."
            )

    def _source_at(self, target: Path) -> Path | None:
        """The source's file that `target` is or holds, also through links."""
        if not target.exists():
            return None
        for source in self._sources:
            if any(map(target.samefile, (source, *source.resolve().parents))):
                return source
        return None


def _refuse_other_than_file(target: Path) -> None:
    if target.is_dir():
        raise WeightsmithError(f"{target} is a folder. Name a file.")
    if target.exists() and not target.is_file():
        raise WeightsmithError(f"{target} is a special file. Name a file.")


def _open_if_checkpoint(path: Path) -> Checkpoint | None:
    try:
        return open_checkpoint(path)
    except WeightsmithError:
        return None


def _has_optimizer(path: Path) -> bool:
    checkpoint = _open_if_checkpoint(path)
    if checkpoint is None:
        return False
    return any(map(is_optimizer, [checkpoint.tree, *children(checkpoint.tree).values()]))


def _describe_loss(old: Path, new: Path) -> str:
    """What replacing a file would lose, other than weights. Empty if nothing."""
    if not old.stat().st_size or own_shards(old):
        return ""
    before = _open_if_checkpoint(old)
    if before is None or before.member or not isinstance(before.tree, dict) or not holds_tensors(before.tree):
        return "is not a plain file of weights"
    if before.container not in _WEIGHTS_CONTAINERS:
        return f"is a {before.container} file, which holds more than weights"

    entries = top_level_keys(before)
    if len(entries) <= 1 and len(before.tree) <= 1:
        # A lone entry only wraps the weights.
        entries = []
    entries += [key for key, value in children(before.tree).items() if role_of(key, value) == "optimizer"]
    if not entries:
        return ""
    after = _open_if_checkpoint(new)
    kept = children(after.tree) if after else {}
    if lost := [key for key in dict.fromkeys(entries) if key not in kept]:
        return f"holds training state or other entries, which would be lost: {listing(lost)}"
    return ""
