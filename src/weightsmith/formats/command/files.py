"""Staging a command's {input} and {output}.

They have the same relative paths in every build and on every machine, so a tool that records its arguments
gives the same bytes. {input} and the files beside it are copies, so whatever a tool writes there is thrown
away.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import COMMAND_LOCKS, COMMAND_STAGING, discard
from weightsmith.storage.paths import walk_with_links
from weightsmith.storage.stamps import stable_stamp, stamp
from weightsmith.storage.store import copy_file
from weightsmith.tracking.hooks.commands import STEM, InputFolder
from weightsmith.tracking.hooks.file_state import stamp_of, type_of
from weightsmith.tracking.tracker import Event

# A file or folder beside a checkpoint is copied in case it is needed, if it stays under both limits.
_LARGE_BYTES = 8 << 20
_MANY_FILES = 1000


class CommandFiles:
    """The folder with one command's input/ and output/. The paths that it gives are relative to `root`."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self.folder = folder
        # Set if {input} is a checkpoint.
        self.inputs: InputFolder | None = None
        # The names beside the checkpoint that were too large to copy.
        self.left_out: list[str] = []
        # The stamp that each original had when it was copied.
        self._stamps: dict[str, tuple[int, ...] | None] = {}

    def output(self, file: str) -> str:
        """The path for {output}. Its folder is created."""
        path = self.folder / "output" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        return self._relative(path)

    def artifact_input(self, path: Path, files: list[Path]) -> str:
        """Copy an artifact, and return the path for {input}.

        `path` is its main file or its folder, and `files` are all of its files.
        """
        folder = self.folder / "input"
        if files == [path]:
            copy = folder / neutral_name(path.name)
            self._copy(path, copy)
            return self._relative(copy)
        top = Path(os.path.commonpath([path.parent, *files]))
        for file in files:
            self._copy(file, folder / file.relative_to(top))
        return self._relative(folder / path.relative_to(top))

    def source_input(self, path: Path, needed: Iterable[Path]) -> str:
        """Copy a checkpoint and the small files beside it, such as a config. Returns the path for {input}.

        The files in `needed` are copied whatever their size.
        """
        path = Path(os.path.abspath(path))
        folder = self.folder / "input"
        suffixes = "" if path.is_dir() else _suffixes(path.name)
        self.inputs = InputFolder(str(folder), str(path.parent), path.name.removesuffix(suffixes))
        copy = folder / (STEM + suffixes)
        if path.is_dir():
            copy.mkdir(parents=True)
            for file in walk_with_links(path):
                self._copy(file, copy / file.relative_to(path))
        else:
            self._copy(path, copy)

        for file in self._neighbours(path, needed):
            for place in self.inputs.places_of(str(file)):
                # Another job may be replacing the file, or it may be somebody else's.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._copy(file, Path(place))
        return self._relative(copy)

    def at_original(self, event: Event) -> Event:
        """Turn an event on a copy beside {input} into one on the original beside the checkpoint."""
        if self.inputs is None or event.kind == "link":
            return event
        original = self.inputs.original(event.name)
        if original is None:
            return event
        if event.kind == "probe":
            return Event(event.kind, original, type_of(original))
        if event.kind in ("read", "either", "code"):
            return Event(event.kind, original, self._stamps.get(original) or stamp_of(original))
        if event.kind == "list":
            # The folder is listed again, since its copy also has the names that start with `input`.
            return Event(event.kind, original, None)
        return Event(event.kind, original, event.seen)

    def move_output(self, staging: Path) -> None:
        """Move all that the program wrote in output/ to the artifact's staging folder."""
        output = self.folder / "output"
        for parent, folders, files in os.walk(output):
            target = staging / Path(parent).relative_to(output)
            target.mkdir(exist_ok=True)
            links = [name for name in folders if Path(parent, name).is_symlink()]
            for name in (*files, *links):
                shutil.move(Path(parent, name), target / name)

    def _neighbours(self, checkpoint: Path, needed: Iterable[Path]) -> list[Path]:
        """The other files to copy with a checkpoint. What is too large is added to `left_out`."""
        files = {Path(os.path.abspath(file)) for file in needed}
        with contextlib.suppress(OSError):
            for entry in sorted(checkpoint.parent.iterdir()):
                if entry == checkpoint or self.folder.is_relative_to(entry):
                    continue
                small_files = _small_files(entry)
                if small_files is not None:
                    files.update(small_files)
                elif entry not in files:
                    self.left_out.append(entry.name)
        return sorted(file for file in files if not file.is_relative_to(checkpoint))

    def _copy(self, file: Path, target: Path) -> None:
        """Copy the file, and record its stamp. A link would let the program write to the original."""
        # This waits for the file system's clock to tick, so that a later write changes the stamp.
        stable_stamp(file)
        self._stamps.setdefault(str(file), stamp_of(str(file)))
        copy_file(file, target, keep_mode=True)

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self._root)


@contextlib.contextmanager
def command_files(root: Path, recipe: str, artifact: str) -> Iterator[CommandFiles]:
    """An empty folder for one command, which is locked for the length of the block and then removed."""
    folder = root / COMMAND_STAGING / recipe / artifact
    with contextlib.ExitStack() as stack:
        try:
            # `weightsmith reproduce` may run the same command beside a build.
            stack.enter_context(locked(root / COMMAND_LOCKS / recipe / artifact))
        except OSError:
            # It may also run in a project that can't be written to.
            folder = Path(tempfile.gettempdir(), "staging", recipe, artifact)
        discard(folder)
        stack.callback(discard, folder)
        yield CommandFiles(root, folder)


def neutral_name(name: str) -> str:
    """A name that stays the same when the file is renamed."""
    return STEM + _suffixes(Path(name).name)


def _suffixes(name: str) -> str:
    """The endings that give a file's type: all of `.tar.gz`, but not the `.25` of `loss=0.25.ckpt`."""
    match = re.search(r"(?<=.)(\.7z|\.[A-Za-z][A-Za-z0-9]*)+$", name)
    if match is None:
        return ""
    return match[0]


def _small_files(entry: Path) -> list[Path] | None:
    """The file, or the files in the folder. None if that is too much to copy in case it is needed."""
    candidates = [entry]
    if entry.is_dir():
        candidates = list(itertools.islice(walk_with_links(entry), _MANY_FILES))
    if len(candidates) == _MANY_FILES:
        return None
    sizes = {}
    for file in candidates:
        file_stamp = stamp(file)
        if file_stamp and file.is_file():
            # A stamp starts with the size.
            sizes[file] = file_stamp[0]
    if sum(sizes.values()) >= _LARGE_BYTES:
        return None
    return list(sizes)
