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
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.search.roles import is_optimizer, role_of
from weightsmith.checkpoints.shard_files import own_shards, preferred_to, spellings_of
from weightsmith.checkpoints.tree import children, holds_tensors
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.errors import WeightsmithError, listing
from weightsmith.storage.atomic import sync_contents, sync_path
from weightsmith.storage.ownership import Owned
from weightsmith.storage.paths import files_under

_WEIGHTS_ALONE = ("torch", "torch-legacy", "safetensors", "sparse", "shards", "npz")


class Destination:
    def __init__(self, main: Path, manifest: Path, sources: list[Path], force: bool) -> None:
        """`main` is the file or folder that a consumer opens."""
        self._main, self._folder, self._manifest = main, main.parent, manifest
        self._sources, self._force = sources, force

    def refuse_early(self, is_file: bool) -> None:
        """Refuse what can be seen before any work is done."""
        self._spare_source(self._main)
        if is_file:
            _require_file(self._main)
        if self._main.is_file() and self._main.name not in self._listed() and _has_optimizer(self._main):
            self._require_force(f"{self._main} holds training state, which would be lost")

    def publish(self, staged: Path) -> None:
        """The files that describe others go first and come back last, so old and new never load together."""
        main, manifest = self._main.name, self._manifest.name
        names = sorted(files_under(staged), key=lambda name: (name == manifest, name == main, name))
        for name in names:
            self._spare_source(self._folder / name)
        is_folder = (staged / main).is_dir()
        old = self._listed() | (self._old_folder if is_folder else self._old_files)(staged / main)
        old = {name for name in old if not self._source_at(self._folder / name)}
        owned = Owned(self._folder, old.__contains__)
        for name in [stranger for each in names for stranger in owned.strangers(each)]:
            path = self._folder / name
            if not (name in names and path.is_file() and filecmp.cmp(path, staged / name, shallow=False)):
                self._require_force(f"{path} is in the way, and nothing shows that convert wrote it")
            old.add(name)
        obsolete = sorted(old.difference(names))
        sync_contents(staged)
        owned.remove([manifest])
        if is_folder and not any(owned.strangers(main)):
            names = [main, *(name for name in names if not name.startswith(f"{main}/"))]
        elif names[0] != main:
            owned.remove([main, *sorted(old)])
        for name in names:
            owned.move_in(staged / name, name)
        owned.remove(obsolete)
        sync_path(self._folder)

    def _listed(self) -> set[str]:
        """A manifest of ours, and the files that it lists, unless others have taken their names since."""
        found = read_manifest(self._manifest) if self._manifest.is_file() else None
        if found is None:
            return set()
        sizes = {self._folder / file["path"]: file.get("size") for file in found["files"]}
        # A manifest that was copied from beside another result lists that one's files.
        if not any(path.is_relative_to(name) for path in sizes for name in spellings_of(self._main)):
            return {self._manifest.name}
        fitting = [path for path, size in sizes.items() if path.is_file() and path.stat().st_size == size]
        return {path.relative_to(self._folder).as_posix() for path in (self._manifest, *fitting)}

    def _old_folder(self, new: Path) -> set[str]:
        """The files of an earlier result of the same kind in the destination folder."""
        if self._main.exists() and not self._main.is_dir():
            raise WeightsmithError(
                f"{self._main} is a file, and this format writes a folder. Choose another name."
            )
        before, after = _opened(self._main), _opened(new)
        if before is None or after is None or before.container != after.container:
            return set()
        return {file.relative_to(self._folder).as_posix() for file in before.files}

    def _old_files(self, new: Path) -> set[str]:
        """The destination, and the files that a loader would open in its place, each with its shards."""
        _require_file(self._main)
        named, listed = list(dict.fromkeys([self._main, *spellings_of(self._main)])), self._listed()
        old: list[Path] = []
        for path in filter(os.path.isfile, [*named, *preferred_to(self._main)]):
            if self._source_at(path):
                raise WeightsmithError(
                    f"a loader would open the source {path} in place of {self._main}. Choose another folder."
                )
            if path not in named:
                self._require_force(f"a loader would open the older {path} in place of {self._main}")
            elif path.name not in listed and (loss := _loss(path, new)):
                self._require_force(f"{path} {loss}")
            old += [path, *own_shards(path)]
        return {path.name for path in old}

    def _require_force(self, problem: str) -> None:
        if not self._force:
            raise WeightsmithError(f"{problem}. Write somewhere else, or add --force to replace it.")

    def _spare_source(self, target: Path) -> None:
        if source := self._source_at(target):
            raise WeightsmithError(
                f"writing {target} would overwrite the source {source}. Choose another name."
            )

    def _source_at(self, target: Path) -> Path | None:
        """The source's file that `target` is or holds, also through links."""
        if target.exists():
            for source in self._sources:
                if any(map(target.samefile, (source, *source.resolve().parents))):
                    return source
        return None


def _require_file(target: Path) -> None:
    if target.exists() and not target.is_file():
        raise WeightsmithError(
            f"{target} is {'a folder' if target.is_dir() else 'a special file'}. Name a file."
        )


def _opened(path: Path) -> Checkpoint | None:
    try:
        return open_checkpoint(path)
    except WeightsmithError:
        return None


def _has_optimizer(path: Path) -> bool:
    checkpoint = _opened(path)
    return checkpoint is not None and any(
        map(is_optimizer, [checkpoint.tree, *children(checkpoint.tree).values()])
    )


def _loss(old: Path, new: Path) -> str:
    """What replacing a file would lose, other than weights. Empty if nothing."""
    if not old.stat().st_size or own_shards(old):
        return ""
    before = _opened(old)
    if before is None or before.member or not isinstance(before.tree, dict) or not holds_tensors(before.tree):
        return "is not a plain file of weights"
    if before.container not in _WEIGHTS_ALONE:
        return f"is a {before.container} file, which holds more than weights"
    entries = top_level_keys(before)
    # A lone entry only wraps the weights.
    entries = entries if len(entries) > 1 or len(before.tree) > 1 else []
    entries += [key for key, value in children(before.tree).items() if role_of(key, value) == "optimizer"]
    after = _opened(new) if entries else None
    kept = children(after.tree) if after else {}
    if lost := [key for key in dict.fromkeys(entries) if key not in kept]:
        return f"holds training state or other entries, which would be lost: {listing(lost)}"
    return ""
