"""The one place that changes the artifacts folder.

A job writes into a staging folder. Publishing first notes there what it is about to do, then removes the
old manifest, moves the files, and moves the new manifest in. So no file ever stands beside another
build's manifest, and the next run can finish a publication that was cut short.

A folder artifact is swapped whole, unless the user has put files in it. Then ours are replaced one by one,
and theirs are never moved.
"""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from weightsmith.engine.entry import OutputFile
from weightsmith.engine.project.state import STAGING
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.engine.publish.units import in_units, overlap, units_of
from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.storage.atomic import TEMPORARY_PREFIX, sync_path, write_file
from weightsmith.storage.digests import digest_file
from weightsmith.storage.ownership import (
    NotOursError,
    Owned,
    discard,
    remove_if_empty,
    scratch_in,
    temporary_path,
)
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.stamps import Stamp, inode, stamp

_JOURNAL, _MANIFEST, _FILES = "journal.json", "manifest.json", "files"
# An emptied staging folder waits under this name for the next job, since a rename costs less than a new one.
_SPARE = f"{TEMPORARY_PREFIX}{0:016x}"


class _Journal(msgspec.Struct):
    recipe: str
    manifest: str
    # The files and folders to move, each with its inode: after a swap, the old one is in its place.
    moves: dict[str, int]
    # To remove before the moves, and after them.
    first: list[str]
    last: list[str]
    # The files that were ours when the journal was written. No others are replaced or removed.
    owned: list[str] = []
    version: int = 1


class ArtifactsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._staging = path / STAGING
        self._lock = threading.Lock()
        # Folders that have only gained files. Each is synced once, on closing.
        self._unsynced: set[Path] = set()
        self._process = os.getpid()
        # What each recipe's manifests list, with the folder's stamp. Reading them for each job is quadratic.
        self._listed: dict[str, tuple[Stamp, dict[str, list[str]]]] = {}

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the same file system, for an artifact's files."""
        spare = self._staging / _SPARE
        with temporary_path(self._staging) as area:
            staged = area / _FILES
            try:
                Owned(self._staging).move_in(spare, area.name)
            except OSError:
                staged.mkdir(parents=True)
            yield staged
            with contextlib.suppress(OSError, NotOursError):
                discard(area / _JOURNAL)
                if os.listdir(area) == [_FILES] and not os.listdir(staged):
                    Owned(self._staging).move_in(area, _SPARE)

    def close(self) -> None:
        """Finish syncing. Remove the staging folder, unless a job that was cut short left something there."""
        while self._unsynced:
            with contextlib.suppress(FileNotFoundError):
                sync_path(self._unsynced.pop())
        discard(self._staging / _SPARE)
        remove_if_empty(self._staging)

    def damage(self, job: Job, files: Sequence[OutputFile], trusted: dict[Path, Stamp]) -> dict[str, str]:
        """How each published file differs from `files`. One whose stamp is in `trusted` is not read."""
        folder = self.path / job.recipe
        found = {}
        for file in files:
            path = folder / file.path
            if not path.is_file():
                found[file.path] = "is missing"
            elif (
                path.is_symlink()
                or (now := stamp(path)) is None
                or now[0] != file.size
                or (now != trusted.get(path) and digest_file(path) != file.blake3)
            ):
                found[file.path] = "was changed"
            elif file.executable and not os.access(path, os.X_OK):
                found[file.path] = "is no longer executable"
        return found

    def stamps(self, job: Job, files: Sequence[OutputFile]) -> dict[Path, Stamp]:
        """Of the files and the manifest."""
        names = sorted([job.name + MANIFEST_SUFFIX, *(file.path for file in files)])
        return {path: stamp(path) for path in map((self.path / job.recipe).joinpath, names)}

    def has_manifest(self, job: Job, manifest: bytes) -> bool:
        try:
            return (self.path / job.recipe / (job.name + MANIFEST_SUFFIX)).read_bytes() == manifest
        except OSError:
            return False

    def publish(
        self,
        job: Job,
        staged: Path,
        files: Sequence[OutputFile],
        manifest: bytes,
        earlier: Collection[OutputFile],
        siblings: Collection[Job],
    ) -> None:
        """Move in what is in `staged`, which may be nothing, and then the manifest.

        `earlier` are this artifact's files as last recorded: those that it no longer has are removed.
        """
        folder, area = self.path / job.recipe, staged.parent
        with self._lock:
            others = self._manifests(job.recipe)
            recorded = self._still_recorded(job.recipe, job.name, earlier)
            journal = self._plan(job, staged, files, self._take_over(job, files, recorded, siblings, others))
            moves = journal.moves
            # If nothing is replaced, a power cut can lose nothing, and the journal need only outlast a kill.
            replaces = any(os.path.lexists(folder / name) for name in (*moves, *journal.first, *journal.last))
            if replaces and moves:
                sync_path(staged)
            # Only a whole journal can be read, and by then the manifest is whole too.
            write_file(area / _MANIFEST, manifest, durable=True)
            write_file(area / _JOURNAL, msgspec.json.encode(journal), durable=replaces)
            self._listed.pop(job.recipe, None)
            try:
                self._carry_out(area, journal)
            except KeyboardInterrupt:
                self._carry_out(area, journal)
                raise
            others[job.name] = [file.path for file in files]
            self._listed[job.recipe] = stamp(folder), others
        # A process that doit has forked ends without closing.
        if replaces or os.getpid() != self._process:
            sync_path(folder)
        else:
            self._unsynced.add(folder)

    def recover(self) -> None:
        """Finish the publications that a crash cut short, and remove all other staging."""
        for area in scratch_in(self._staging):
            with contextlib.suppress(OSError, msgspec.MsgspecError, NotOursError):
                journal = msgspec.json.decode((area / _JOURNAL).read_bytes(), type=_Journal)
                names = (journal.recipe, journal.manifest, *journal.moves, *journal.first, *journal.last)
                if journal.version == 1 and all(map(stays_inside, names)) and self._can_resume(area, journal):
                    self._carry_out(area, journal)
            discard(area)
        remove_if_empty(self._staging)

    def published(self, recipe: str | None = None) -> list[tuple[str, str]]:
        """The recipe and name of every artifact that has a manifest here."""
        folders = [recipe] if recipe else sorted(path.name for path in self.path.glob("*") if path.is_dir())
        return [(folder, name) for folder in folders for name in self._manifests(folder)]

    def remove(self, recipe: str, name: str, earlier: Collection[OutputFile], dry_run: bool) -> list[Path]:
        """Remove the files that an artifact's manifest or record lists, and no others."""
        manifests, recorded = self._manifests(recipe), self._still_recorded(recipe, name, earlier)
        manifest = [name + MANIFEST_SUFFIX] if recorded or name in manifests else []
        own = {*recorded, *manifests.pop(name, ())} - {
            file for theirs in manifests.values() for file in theirs
        }
        names = [file for file in (*sorted(own), *manifest) if os.path.lexists(self.path / recipe / file)]
        if not dry_run:
            paths = [f"{recipe}/{file}" for file in names]
            Owned(self.path, set(paths).__contains__).remove(paths)
        return [self.path / recipe / file for file in names]

    def _still_recorded(self, recipe: str, name: str, files: Collection[OutputFile]) -> list[str]:
        """Once the manifest is gone, other bytes under a recorded name may be a new file of the user's."""
        folder = self.path / recipe
        has_manifest = os.path.lexists(folder / (name + MANIFEST_SUFFIX))
        return [file.path for file in files if has_manifest or _holds(folder / file.path, file)]

    def _take_over(
        self,
        job: Job,
        files: Sequence[OutputFile],
        earlier: Collection[str],
        siblings: Collection[Job],
        others: dict[str, list[str]],
    ) -> set[str]:
        """The files and manifests that the job may replace, which are taken out of `others`.

        They are its own, and those of artifacts that stand in its way and are no longer declared there.
        """
        units = units_of(job, [file.path for file in files])
        tops = tuple(unit.partition("/")[0] for unit in units)
        near = [(name, file) for name, theirs in others.items() for file in theirs if file.startswith(tops)]
        displaced = {name for name, file in near if in_units(file, units) and name != job.name}
        for other in siblings:
            if other.name in displaced and any(overlap(file, other.file) for file in others[other.name]):
                shared = next(file for file in others[other.name] if in_units(file, units))
                raise WeightsmithError(f"it and '{other.name}' would both write {shared}")
        own = {*earlier, job.name + MANIFEST_SUFFIX} if earlier else set()
        for name in (displaced | {job.name}) & others.keys():
            own.update(others.pop(name), [name + MANIFEST_SUFFIX])
        return own.difference(*others.values()) if own else own

    def _plan(self, job: Job, staged: Path, files: Sequence[OutputFile], own: set[str]) -> _Journal:
        """The steps that replace the files in `own`. Refuses if anything else stands in the way."""
        folder, manifest = self.path / job.recipe, job.name + MANIFEST_SUFFIX
        # A power cut can leave a file without its manifest. One with the very same bytes loses nothing.
        own = own | {each.path for each in files if each.path not in own and _holds(folder / each.path, each)}
        names = [file.path for file in files]
        if (
            manifest not in own
            and (folder / manifest).is_file()
            and (moved := read_manifest(folder / manifest))
        ):
            # It was moved here with its files, as when a recipe is renamed together with its folder.
            own |= {manifest} | {file["path"] for file in moved["files"]}.intersection(names)
        owned = Owned(folder, own.__contains__)
        if strangers := dict.fromkeys(each for name in (*names, manifest) for each in owned.strangers(name)):
            raise NotOursError(folder / each for each in strangers)
        units = units_of(job, names)
        first = sorted(name for name in own if name.endswith(MANIFEST_SUFFIX) and name != manifest)
        first += [name for name in own if any(unit.startswith(f"{name}/") for unit in units)]
        moves = []
        # The main file names the others. It is removed first and moved in last, so that old and new files
        # never load together.
        for unit in sorted(units, key=lambda unit: unit == job.file):
            if not os.path.lexists(staged / unit):
                continue
            if any(owned.strangers(unit)):
                first += sorted(name for name in own if overlap(name, unit))
                moves += [name for name in names if overlap(name, unit)]
            else:
                moves.append(unit)
        if len(moves) > 1 and job.file in moves:
            first.append(job.file)
        return _Journal(
            job.recipe,
            manifest,
            moves={name: inode(os.lstat(staged / name)) for name in moves},
            first=[manifest, *first] if moves else first,
            last=sorted(own - {*names, manifest}),
            owned=sorted(own),
        )

    def _can_resume(self, area: Path, journal: _Journal) -> bool:
        """Not in a copy of the project, where the inodes tell old from new no longer."""
        folders = (area / _FILES, self.path / journal.recipe)
        return all(
            inode in (_inode(folder / unit) for folder in folders) for unit, inode in journal.moves.items()
        )

    def _carry_out(self, area: Path, journal: _Journal) -> None:
        if not (area / _MANIFEST).exists():
            return
        inside = f"{journal.recipe}/"
        owned = Owned(self.path, {inside + name for name in journal.owned}.__contains__)
        pending = [name for name, inode in journal.moves.items() if _inode(area / _FILES / name) == inode]
        if len(pending) == len(journal.moves):
            owned.remove(inside + name for name in journal.first)
        for name in pending:
            owned.move_in(area / _FILES / name, inside + name)
        owned.remove(inside + name for name in journal.last)
        owned.move_in(area / _MANIFEST, inside + journal.manifest)

    def _manifests(self, recipe: str) -> dict[str, list[str]]:
        """Each artifact's files. A manifest that names another place is the user's copy, and is left out."""
        now = stamp(self.path / recipe)
        if (kept := self._listed.get(recipe)) and kept[0] == now:
            return dict(kept[1])
        found = {}
        for path in sorted((self.path / recipe).glob(f"*{MANIFEST_SUFFIX}")):
            name, manifest = path.name.removesuffix(MANIFEST_SUFFIX), read_manifest(path)
            if manifest and (manifest.get("recipe"), manifest.get("artifact")) == (recipe, name):
                found[name] = [file["path"] for file in manifest["files"]]
        return found


def _holds(path: Path, file: OutputFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size and digest_file(path) == file.blake3


def _inode(path: Path) -> int | None:
    try:
        return inode(os.lstat(path))
    except OSError:
        return None
