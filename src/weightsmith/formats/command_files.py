"""Where a command's {input} and {output} lie: at the same relative paths in every build, on every machine.

So a tool that records its arguments gives the same bytes. {input} and all beside it are copies, so whatever a
tool writes there is thrown away.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from weightsmith.schema.job import MANIFEST_SUFFIX, Job
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import walk_with_links
from weightsmith.storage.stamps import settled_stamp, stamp
from weightsmith.storage.store import copy_file
from weightsmith.tracking.hooks.commands import STEM, InputFolder
from weightsmith.tracking.hooks.files import stamp_of, type_of
from weightsmith.tracking.tracker import Event

COMMAND_STAGING = ".weightsmith/staging"
# What stands beside a checkpoint is copied beforehand only if it is smaller than this.
_LARGE_BYTES, _MANY_FILES = 8 << 20, 1000


class CommandFiles:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self.folder = root, folder
        # Set if {input} is a checkpoint.
        self.inputs: InputFolder | None = None
        # The names beside the checkpoint that were too large to copy.
        self.left_out: list[str] = []
        # The stamp that each original had when it was copied.
        self._stamps: dict[str, tuple[int, ...] | None] = {}

    def output(self, file: str) -> str:
        (self.folder / "output" / file).parent.mkdir(parents=True, exist_ok=True)
        return self._relative(self.folder / "output" / file)

    def artifact_input(self, path: Path, files: list[Path]) -> str:
        """`path` is an artifact's main file or its folder, and `files` are all of its files."""
        if files == [path]:
            return self._relative(self._put(path, self.folder / "input" / neutral_name(path.name)))
        top = Path(os.path.commonpath([path.parent, *files]))
        for file in files:
            self._put(file, self.folder / "input" / file.relative_to(top))
        return self._relative(self.folder / "input" / path.relative_to(top))

    def source_input(self, path: Path, needed: Iterable[Path]) -> str:
        """What stands beside a checkpoint, such as a config, stands beside {input} too.

        The files in `needed` are copied whatever their size.
        """
        path = Path(os.path.abspath(path))
        suffixes = "" if path.is_dir() else _suffixes(path.name)
        inputs = InputFolder(str(self.folder / "input"), str(path.parent), path.name.removesuffix(suffixes))
        self.inputs, main = inputs, self.folder / "input" / (STEM + suffixes)
        if path.is_dir():
            main.mkdir(parents=True)
            for file in walk_with_links(path):
                self._put(file, main / file.relative_to(path))
        else:
            self._put(path, main)
        beside = {Path(os.path.abspath(file)) for file in needed}
        with contextlib.suppress(OSError):
            for entry in sorted(path.parent.iterdir()):
                if entry != path and not self.folder.is_relative_to(entry):
                    small = _small_files(entry)
                    beside.update(small or ())
                    self.left_out += [entry.name] if small is None and entry not in beside else []
        for file in sorted(file for file in beside if not file.is_relative_to(path)):
            for place in inputs.places_of(str(file)):
                # Another job may be replacing it, or it may be none of our business.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._put(file, Path(place))
        return self._relative(main)

    def at_original(self, event: Event) -> Event:
        """An event beside {input}, as one on the file beside the checkpoint that was copied there."""
        original = self.inputs.original(event.name) if self.inputs and event.kind != "link" else None
        if original is None:
            return event
        if event.kind == "probe":
            return Event(event.kind, original, type_of(original))
        if event.kind in ("read", "either", "code"):
            return Event(event.kind, original, self._stamps.get(original) or stamp_of(original))
        # A folder is listed again, since its copy also has the names that start with `input`.
        return Event(event.kind, original, None if event.kind == "list" else event.seen)

    def move_output(self, staging: Path) -> None:
        output = self.folder / "output"
        for parent, folders, names in os.walk(output):
            target = staging / Path(parent).relative_to(output)
            target.mkdir(exist_ok=True)
            for name in (*names, *(each for each in folders if Path(parent, each).is_symlink())):
                shutil.move(Path(parent, name), target / name)

    def _put(self, file: Path, target: Path) -> Path:
        """A link would let the program write to the original. Btrfs and XFS share a copy's blocks."""
        settled_stamp(file)
        self._stamps.setdefault(str(file), stamp_of(str(file)))
        copy_file(file, target)
        shutil.copymode(file, target)
        return target

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self._root)


@contextlib.contextmanager
def command_files(root: Path, recipe: str, artifact: str) -> Iterator[CommandFiles]:
    folder = root / COMMAND_STAGING / recipe / artifact
    with contextlib.ExitStack() as stack:
        try:
            # `weightsmith reproduce` may run the same command beside a build.
            stack.enter_context(locked(root / f"{COMMAND_STAGING}-locks" / recipe / artifact))
        except OSError:
            # It may also run in a project that can't be written to.
            folder = Path(tempfile.gettempdir(), "staging", recipe, artifact)
        discard(folder)
        stack.callback(discard, folder)
        yield CommandFiles(root, folder)


def files_of(artifact: Job, path: Path, with_manifest: bool = False) -> list[Path]:
    """All the files of a published artifact, given its main file or folder."""
    folder = path.parents[len(Path(artifact.file).parts) - 1]
    manifest = folder / f"{artifact.name}{MANIFEST_SUFFIX}"
    files = [folder / file["path"] for file in json.loads(manifest.read_bytes())["files"]]
    return [*files, manifest] if with_manifest else files


def neutral_name(name: str) -> str:
    """A name that stays the same when the file is renamed."""
    return STEM + _suffixes(Path(name).name)


def _suffixes(name: str) -> str:
    """`.tar.gz` says what a file is, and the `.25` of `loss=0.25.ckpt` does not."""
    found = re.search(r"(?<=.)(\.7z|\.[A-Za-z][A-Za-z0-9]*)+$", name)
    return found[0] if found else ""


def _small_files(entry: Path) -> list[Path] | None:
    """The file, or the files in the folder. None if that is too much to copy in case it is needed."""
    files = list(itertools.islice(walk_with_links(entry), _MANY_FILES)) if entry.is_dir() else [entry]
    stamps = {file: found for file in files if (found := stamp(file)) and file.is_file()}
    is_small = len(files) < _MANY_FILES and sum(found[0] for found in stamps.values()) < _LARGE_BYTES
    return list(stamps) if is_small else None
