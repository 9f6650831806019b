"""The one place that changes the artifacts folder.

A job writes into a staging folder. Publishing first notes there what it is about to do, then removes the
old manifest, moves the files, and moves the new manifest in. So no file ever stands beside another
build's manifest, and the next run can finish a publication that was cut short.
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
from weightsmith.storage.atomic import (
    make_folders,
    remove_empty_folders,
    remove_path,
    replace_path,
    sync_path,
    temporary_path,
    write_file,
)
from weightsmith.storage.digests import digest_file
from weightsmith.storage.paths import files_under, stays_inside
from weightsmith.storage.stamps import Stamp, inode, stamp

_JOURNAL, _MANIFEST, _FILES = "journal.json", "manifest.json", "files"
# An emptied staging folder waits under this name for the next job, since a rename costs less than a new one.
_SPARE = "spare"


class _Journal(msgspec.Struct):
    recipe: str
    manifest: str
    # The files and folders to move, each with its inode: after a swap, the old one is in its place.
    moves: dict[str, int]
    # To remove before the moves, and after them.
    first: list[str]
    last: list[str]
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
                os.rename(spare, area)
            except OSError:
                staged.mkdir(parents=True)
            yield staged
            with contextlib.suppress(OSError):
                os.unlink(area / _JOURNAL)
                if os.listdir(area) == [_FILES] and not os.listdir(staged):
                    os.rename(area, spare)

    def close(self) -> None:
        """Finish syncing. Remove the staging folder, unless a job that was cut short left something there."""
        while self._unsynced:
            with contextlib.suppress(FileNotFoundError):
                sync_path(self._unsynced.pop())
        remove_path(self._staging / _SPARE)
        with contextlib.suppress(OSError):
            self._staging.rmdir()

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
        listed = {file.path for file in files}
        for unit in units_of(job, listed):
            inside = (f"{unit}/{name}" for name in files_under(folder / unit))
            found |= {name: "was added" for name in inside if name not in listed}
        return found

    def stamps(self, job: Job, files: Sequence[OutputFile]) -> dict[Path, Stamp]:
        """Of the files, the manifest, and an artifact's own folders, which show a file that is added."""
        folder, depth = self.path / job.recipe, job.file.count("/") + 1
        names = {job.name + MANIFEST_SUFFIX}
        for parts in (file.path.split("/") for file in files):
            names.update("/".join(parts[:end]) for end in range(min(depth, len(parts)), len(parts) + 1))
        return {path: stamp(path) for path in map(folder.joinpath, sorted(names))}

    def has_manifest(self, job: Job, manifest: bytes) -> bool:
        try:
            return (self.path / job.recipe / (job.name + MANIFEST_SUFFIX)).read_bytes() == manifest
        except OSError:
            return False

    def strangers(self, job: Job, names: Collection[str], earlier: Collection[str]) -> list[Path]:
        """The files that publishing would replace, and that no manifest or record lists."""
        folder = self.path / job.recipe
        there = [unit for unit in units_of(job, names) if (folder / unit).is_file()]
        there += [f"{unit}/{name}" for unit in units_of(job, names) for name in files_under(folder / unit)]
        manifests = self._manifests(job.recipe) if there else {}
        listed = {*earlier, *(file for files in manifests.values() for file in files)}
        return [folder / name for name in there if name not in listed]

    def publish(
        self,
        job: Job,
        staged: Path,
        files: Sequence[OutputFile],
        manifest: bytes,
        earlier: Collection[str],
        siblings: Collection[Job],
    ) -> None:
        """Move in what is in `staged`, which may be nothing, and then the manifest.

        `earlier` are this artifact's files as last recorded: those that it no longer has are removed.
        """
        folder, area = self.path / job.recipe, staged.parent
        units = units_of(job, [file.path for file in files])
        # The main file names the others. It is removed first and moved in last, so old and new never load
        # together.
        moves = sorted(
            (unit for unit in units if os.path.lexists(staged / unit)), key=lambda unit: unit == job.file
        )
        with self._lock:
            others = self._manifests(job.recipe)
            own = {*earlier, *others.pop(job.name, ())}
            tops = tuple(unit.partition("/")[0] for unit in units)
            near = [
                (name, file) for name, theirs in others.items() for file in theirs if file.startswith(tops)
            ]
            displaced = list(dict.fromkeys(name for name, file in near if in_units(file, units)))
            for other in siblings if displaced else ():
                if other.name in displaced and any(overlap(file, other.file) for file in others[other.name]):
                    shared = next(file for file in others[other.name] if in_units(file, units))
                    raise WeightsmithError(f"it and '{other.name}' would both write {shared}")
            own.update(file for name in displaced for file in others.pop(name))
            own.difference_update(*others.values() if own else ())
            first = [name + MANIFEST_SUFFIX for name in (*displaced, *([job.name] if moves else []))]
            first += [job.file] if len(moves) > 1 and job.file in moves else []
            journal = _Journal(
                job.recipe,
                job.name + MANIFEST_SUFFIX,
                {unit: inode(os.lstat(staged / unit)) for unit in moves},
                first + [file for file in own if any(unit.startswith(f"{file}/") for unit in units)],
                sorted(file for file in own if not any(overlap(file, unit) for unit in units)),
            )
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
        for area in self._staging.glob("*"):
            with contextlib.suppress(OSError, msgspec.MsgspecError):
                journal = msgspec.json.decode((area / _JOURNAL).read_bytes(), type=_Journal)
                names = (journal.recipe, journal.manifest, *journal.moves, *journal.first, *journal.last)
                if journal.version == 1 and all(map(stays_inside, names)) and self._can_resume(area, journal):
                    self._carry_out(area, journal)
        remove_path(self._staging)

    def published(self, recipe: str | None = None) -> list[tuple[str, str]]:
        """The recipe and name of every artifact that has a manifest here."""
        folders = [recipe] if recipe else sorted(path.name for path in self.path.glob("*") if path.is_dir())
        return [(folder, name) for folder in folders for name in self._manifests(folder)]

    def remove(self, recipe: str, name: str, recorded: Collection[str], dry_run: bool) -> list[Path]:
        """Remove the files that an artifact's manifest or record lists, and no others."""
        manifests = self._manifests(recipe)
        manifest = [name + MANIFEST_SUFFIX] if recorded or name in manifests else []
        own = {*recorded, *manifests.pop(name, ())} - {
            file for theirs in manifests.values() for file in theirs
        }
        names = [file for file in (*sorted(own), *manifest) if os.path.lexists(self.path / recipe / file)]
        if not dry_run:
            self._remove_files(recipe, names)
        return [self.path / recipe / file for file in names]

    def _can_resume(self, area: Path, journal: _Journal) -> bool:
        """Not in a copy of the project, where the inodes tell old from new no longer."""
        folders = (area / _FILES, self.path / journal.recipe)
        return all(
            inode in (_inode(folder / unit) for folder in folders) for unit, inode in journal.moves.items()
        )

    def _carry_out(self, area: Path, journal: _Journal) -> None:
        folder = self.path / journal.recipe
        if not (area / _MANIFEST).exists():
            return
        pending = [unit for unit, inode in journal.moves.items() if _inode(area / _FILES / unit) == inode]
        if len(pending) == len(journal.moves):
            self._remove_files(journal.recipe, journal.first)
        for unit in pending:
            make_folders((folder / unit).parent)
            replace_path(area / _FILES / unit, folder / unit)
        self._remove_files(journal.recipe, journal.last)
        replace_path(area / _MANIFEST, folder / journal.manifest)

    def _remove_files(self, recipe: str, names: Sequence[str]) -> None:
        for name in names:
            if not os.path.lexists(os.path.join(self.path, recipe, name)):
                continue
            top = self.path.resolve()
            path = top / recipe / name
            # Don't delete through a linked folder, or delete a folder that now has the file's name.
            if path.parent.resolve() == path.parent and (path.is_symlink() or not path.is_dir()):
                remove_path(path)
                remove_empty_folders(path.parent, top)

    def _manifests(self, recipe: str) -> dict[str, list[str]]:
        now = stamp(self.path / recipe)
        if (kept := self._listed.get(recipe)) and kept[0] == now:
            return dict(kept[1])
        found = {}
        for path in sorted((self.path / recipe).glob(f"*{MANIFEST_SUFFIX}")):
            if manifest := read_manifest(path):
                found[path.name.removesuffix(MANIFEST_SUFFIX)] = [file["path"] for file in manifest["files"]]
        return found


def _inode(path: Path) -> int | None:
    try:
        return inode(os.lstat(path))
    except OSError:
        return None
