"""The one place that changes the artifacts folder.

A job writes into a staging folder. Publishing first notes there what it is about to do, then removes the
old manifest, moves the files, and moves the new manifest in. So no file ever stands beside another
build's manifest, and the next run can finish a publication that was cut short.

An artifact is moved in *units*: its main file or folder, and each thing that stands beside it. A unit is
moved in one step, so a folder is swapped whole, unless the user has put files in it. Then ours are replaced
one by one, and theirs are never moved.
"""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from weightsmith.engine.entry import OutputFile
from weightsmith.engine.publish.manifest import read_manifest
from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.storage.atomic import sync_path, write_file
from weightsmith.storage.digests import digest_file
from weightsmith.storage.flat_names import folded
from weightsmith.storage.ownership import (
    STAGING,
    NotOursError,
    Owned,
    discard,
    remove_if_empty,
    scratch_in,
    temporary_path,
)
from weightsmith.storage.paths import stays_inside
from weightsmith.storage.stamps import Stamp, inode, stamp

# What `damage` says of a file that has other content.
EDITED = "was changed"

# The names in a job's staging area.
_FILES = "files"
_MANIFEST = "manifest.json"
_JOURNAL = "journal.json"

# The files that each of a recipe's manifests lists, by the artifact's name.
_ListedFiles = dict[str, list[str]]


def units_of(job: Job, names: Collection[str]) -> list[str]:
    """The units that these files of the job belong to."""
    depth = job.file.count("/") + 1
    return sorted({"/".join(name.split("/")[:depth]) for name in names})


def overlap(first: str, second: str) -> bool:
    """Whether two relative paths are the same, or one lies inside the other."""
    return first == second or first.startswith(f"{second}/") or second.startswith(f"{first}/")


class _Journal(msgspec.Struct):
    """The steps of one publication. Names are relative to the recipe's folder."""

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
    """Stages, publishes, inspects and removes artifacts. Jobs may use it from several threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._staging = path / STAGING
        self._lock = threading.Lock()
        # Folders that have only gained files. Each is synced once, on closing.
        self._unsynced: set[Path] = set()
        self._process = os.getpid()
        # What each recipe's manifests list, with the folder's stamp. Reading them for each job is quadratic.
        self._listed: dict[str, tuple[Stamp, _ListedFiles]] = {}

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the same file system, for an artifact's files. It is removed afterwards."""
        with temporary_path(self._staging) as area:
            staged = area / _FILES
            staged.mkdir(parents=True)
            yield staged

    def close(self) -> None:
        """Finish syncing. Remove the staging folder, unless a job that was cut short left something there."""
        while self._unsynced:
            with contextlib.suppress(FileNotFoundError):
                sync_path(self._unsynced.pop())
        remove_if_empty(self._staging)

    def damage(self, job: Job, files: Sequence[OutputFile], trusted: dict[Path, Stamp]) -> dict[str, str]:
        """How each published file differs from `files`. One whose stamp is in `trusted` is not read."""
        problems = {}
        for file in files:
            path = self.path / job.recipe / file.path
            if not path.is_file():
                problems[file.path] = "is missing"
            elif not _is_unchanged(path, file, trusted.get(path)):
                problems[file.path] = EDITED
            elif file.executable and not os.access(path, os.X_OK):
                problems[file.path] = "is no longer executable"
        return problems

    def stamps(self, job: Job, files: Sequence[OutputFile]) -> dict[Path, Stamp]:
        """The stamps of an artifact's published files and of its manifest."""
        folder = self.path / job.recipe
        names = sorted([job.name + MANIFEST_SUFFIX, *(file.path for file in files)])
        return {path: stamp(path) for path in map(folder.joinpath, names)}

    def has_manifest(self, job: Job, manifest: bytes) -> bool:
        """Whether the job's published manifest has exactly these bytes."""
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
        old_files: Collection[OutputFile],
        siblings: Collection[Job],
    ) -> None:
        """Move in what is in `staged`, which may be nothing, and then the manifest.

        `old_files` are this artifact's files as last recorded: those that it no longer has are removed.
        """
        folder = self.path / job.recipe
        area = staged.parent
        names = [file.path for file in files]
        with self._lock:
            listed = self._listed_files(job.recipe)
            replaced = _artifacts_to_replace(job, names, siblings, listed)
            recorded = self._still_recorded(job.recipe, job.name, old_files)
            replaceable = _replaceable_files(job, recorded, replaced, listed)
            journal = _plan_publication(job, folder, staged, files, replaceable)

            # If nothing is replaced, a power cut can lose nothing, and the journal need only outlast a kill.
            touched = (*journal.moves, *journal.first, *journal.last)
            replaces = any(os.path.lexists(folder / name) for name in touched)
            if replaces and journal.moves:
                sync_path(staged)
            # Only a whole journal can be read, and by then the manifest is whole too.
            write_file(area / _MANIFEST, manifest, durable=True)
            write_file(area / _JOURNAL, msgspec.json.encode(journal), durable=replaces)

            self._listed.pop(job.recipe, None)
            try:
                self._carry_out(area, journal)
            except KeyboardInterrupt:
                # Finish the remaining steps before ending.
                self._carry_out(area, journal)
                raise
            for name in replaced:
                del listed[name]
            listed[job.name] = names
            self._listed[job.recipe] = stamp(folder), listed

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
                if self._can_resume(area, journal):
                    self._carry_out(area, journal)
            discard(area)
        remove_if_empty(self._staging)

    def published(self, recipe: str | None = None) -> list[tuple[str, str]]:
        """The recipe and name of every artifact that has a manifest here, or of one recipe's."""
        if recipe:
            return [(recipe, name) for name in self._listed_files(recipe)]
        folders = sorted(path.name for path in self.path.glob("*") if path.is_dir())
        return [(folder, name) for folder in folders for name in self._listed_files(folder)]

    def remove(self, recipe: str, name: str, old_files: Collection[OutputFile], dry_run: bool) -> list[Path]:
        """Remove the files that an artifact's manifest or record lists, and no others. Returns them."""
        folder = self.path / recipe
        listed = self._listed_files(recipe)
        recorded = self._still_recorded(recipe, name, old_files)
        others = [files for other, files in listed.items() if other != name]
        names = sorted({*recorded, *listed.get(name, ())}.difference(*others))
        if recorded or name in listed:
            names.append(name + MANIFEST_SUFFIX)
        names = [file for file in names if os.path.lexists(folder / file)]
        if not dry_run:
            paths = [f"{recipe}/{file}" for file in names]
            Owned(self.path, set(paths).__contains__).remove(paths)
        return [folder / file for file in names]

    def _still_recorded(self, recipe: str, name: str, files: Collection[OutputFile]) -> list[str]:
        """The recorded files that are still ours.

        Once the manifest is gone, other bytes under a recorded name may be a new file of the user's.
        """
        folder = self.path / recipe
        has_manifest = os.path.lexists(folder / (name + MANIFEST_SUFFIX))
        return [file.path for file in files if has_manifest or _has_content(folder / file.path, file)]

    def _can_resume(self, area: Path, journal: _Journal) -> bool:
        """Whether a journal is safe to finish. In a copy of the project, inodes don't tell old from new."""
        names = (journal.recipe, journal.manifest, *journal.moves, *journal.first, *journal.last)
        if journal.version != 1 or not all(map(stays_inside, names)):
            return False
        return all(
            expected in (_inode(area / _FILES / name), _inode(self.path / journal.recipe / name))
            for name, expected in journal.moves.items()
        )

    def _carry_out(self, area: Path, journal: _Journal) -> None:
        """Take those of the journal's steps that have not been taken yet."""
        if not (area / _MANIFEST).exists():
            return
        staged = area / _FILES
        prefix = f"{journal.recipe}/"
        owned = Owned(self.path, {prefix + name for name in journal.owned}.__contains__)
        pending = [name for name, expected in journal.moves.items() if _inode(staged / name) == expected]
        if len(pending) == len(journal.moves):
            owned.remove(prefix + name for name in journal.first)
        for name in pending:
            owned.move_in(staged / name, prefix + name)
        owned.remove(prefix + name for name in journal.last)
        owned.move_in(area / _MANIFEST, prefix + journal.manifest)

    def _listed_files(self, recipe: str) -> _ListedFiles:
        """Each artifact's files. A manifest that names another place is the user's copy, and is left out."""
        folder = self.path / recipe
        if recipe in self._listed:
            folder_stamp, listed = self._listed[recipe]
            if folder_stamp == stamp(folder):
                return dict(listed)
        listed = {}
        for path in sorted(folder.glob(f"*{MANIFEST_SUFFIX}")):
            name = path.name.removesuffix(MANIFEST_SUFFIX)
            manifest = read_manifest(path)
            if manifest and (manifest.get("recipe"), manifest.get("artifact")) == (recipe, name):
                listed[name] = [file["path"] for file in manifest["files"]]
        return listed


def _artifacts_to_replace(
    job: Job, names: list[str], siblings: Collection[Job], listed: _ListedFiles
) -> set[str]:
    """The job's own published artifact, and those that are in the way of its files, `names`.

    Raises if one that is in the way is still declared in that place.
    """
    units = units_of(job, names)
    # Comparing the start of a name first is quick, and rules out nearly all files.
    tops = tuple(unit.partition("/")[0] for unit in units)
    conflicts: dict[str, str] = {}
    for artifact, files in listed.items():
        for file in files:
            if file.startswith(tops) and artifact != job.name and any(overlap(file, unit) for unit in units):
                conflicts.setdefault(artifact, file)
    for other in siblings:
        if other.name in conflicts and any(overlap(file, other.file) for file in listed[other.name]):
            raise WeightsmithError(f"it and '{other.name}' would both write {conflicts[other.name]}")
    return {*conflicts, job.name} & listed.keys()


def _replaceable_files(job: Job, recorded: list[str], replaced: set[str], listed: _ListedFiles) -> set[str]:
    """The job's recorded files, and those of the `replaced` artifacts, unless another artifact lists them."""
    files = set(recorded)
    if recorded:
        files.add(job.name + MANIFEST_SUFFIX)
    for artifact in replaced:
        files.update(listed[artifact], [artifact + MANIFEST_SUFFIX])
    if not files:
        return files
    return files.difference(*(theirs for artifact, theirs in listed.items() if artifact not in replaced))


def _plan_publication(
    job: Job, folder: Path, staged: Path, files: Sequence[OutputFile], replaceable: set[str]
) -> _Journal:
    """The steps that put `files` in place of the `replaceable` ones. Raises if others are in the way."""
    manifest = job.name + MANIFEST_SUFFIX
    names = [file.path for file in files]
    respelt = _respelt_files(folder, replaceable, [*names, manifest])
    replaceable = replaceable | set(respelt.values())
    ours = replaceable | _adoptable_files(folder, manifest, files, replaceable)
    owned = Owned(folder, ours.__contains__)
    strangers = [stranger for name in (*names, manifest) for stranger in owned.strangers(name)]
    if strangers:
        raise NotOursError(folder / name for name in dict.fromkeys(strangers))

    units = units_of(job, names)
    # Other artifacts' manifests go before their files do, and so does a file where a folder is needed.
    first = sorted(name for name in ours if name.endswith(MANIFEST_SUFFIX) and name != manifest)
    first += [name for name in ours if any(unit.startswith(f"{name}/") for unit in units)]
    moves = []
    # The main file names the others. It is removed first and moved in last, so that old and new files
    # never load together.
    for unit in sorted(units, key=lambda unit: unit == job.file):
        if not os.path.lexists(staged / unit):
            continue
        if any(owned.strangers(unit)):
            # The user has files in this folder, so ours are replaced one by one.
            first += sorted(name for name in ours if overlap(name, unit))
            moves += [name for name in names if overlap(name, unit)]
        else:
            moves.append(unit)
    if len(moves) > 1 and job.file in moves:
        first.append(job.file)
    if moves:
        first.insert(0, manifest)
    return _Journal(
        job.recipe,
        manifest,
        moves={name: inode(os.lstat(staged / name)) for name in moves},
        first=first,
        last=sorted(ours - {*names, manifest, *respelt}),
        owned=sorted(ours),
    )


def _respelt_files(folder: Path, old_names: set[str], names: list[str]) -> dict[str, str]:
    """Each old name that is the same file as a new one, with that. macOS and Windows ignore letter case."""
    by_folded = {folded(name): name for name in names}
    respelt = {}
    for old in old_names.difference(names):
        new = by_folded.get(folded(old))
        if new and _inode(folder / old) is not None and _inode(folder / old) == _inode(folder / new):
            respelt[old] = new
    return respelt


def _adoptable_files(folder: Path, manifest: str, files: Sequence[OutputFile], ours: set[str]) -> set[str]:
    """Files in the way that no record or manifest of this artifact lists, but that may be replaced."""
    # A power cut can leave a file without its manifest. One with the very same bytes loses nothing.
    adoptable = {
        file.path for file in files if file.path not in ours and _has_content(folder / file.path, file)
    }
    if manifest in ours or not (folder / manifest).is_file():
        return adoptable
    if moved := read_manifest(folder / manifest):
        # It was moved here with its files, as when a recipe is renamed together with its folder.
        adoptable.add(manifest)
        adoptable |= {file["path"] for file in moved["files"]} & {file.path for file in files}
    return adoptable


def _is_unchanged(path: Path, file: OutputFile, trusted: Stamp) -> bool:
    """Whether `path` is a plain file with this content. It is not read if it still has the trusted stamp."""
    present = stamp(path)
    if path.is_symlink() or present is None or present[0] != file.size:
        return False
    return present == trusted or digest_file(path) == file.blake3


def _has_content(path: Path, file: OutputFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size and digest_file(path) == file.blake3


def _inode(path: Path) -> int | None:
    try:
        return inode(os.lstat(path))
    except OSError:
        return None
