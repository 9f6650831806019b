"""The one rule for deleting and replacing: we touch only what we can prove that we wrote.

There are two proofs, and every removal and replacement in the package uses one of them:

- A marker in the path. The state folder and scratch names are ours with all that they hold: see `discard`.
- A list. In a folder that we share with the user, a manifest or a record says which files are ours: see
  `Owned`. A cache's files are named after their digests, which serves as its list.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from weightsmith.errors import WeightsmithError, listing
from weightsmith.storage.atomic import (
    TEMPORARY_PREFIX,
    AnyPath,
    make_folders,
    remove_path,
    replace_path,
    temporary_name,
    write_file,
)
from weightsmith.storage.paths import portable_path

STATE_FOLDER = ".weightsmith"
# Inside the artifacts folder, so that publishing is a rename.
STAGING = ".staging"
# Where an external command finds its input and writes its output.
COMMAND_STAGING = f"{STATE_FOLDER}/staging"
# Each folder there has a lock of the same name here. The lock stays, and so proves that the folder is ours.
COMMAND_LOCKS = f"{STATE_FOLDER}/staging-locks"
# A process's own folder among the system's temporary files is named with this and eight hex digits.
PROCESS_PREFIX = "weightsmith-"

_SCRATCH = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{16}}")
_MARKED = re.compile(
    rf"(^|[/\\])({re.escape(STATE_FOLDER)}|{_SCRATCH.pattern}|{PROCESS_PREFIX}[0-9a-f]{{8}})($|[/\\])"
)


class NotOursError(WeightsmithError):
    """A build would overwrite something that no build wrote."""

    def __init__(self, paths: Iterable[Path]) -> None:
        names = listing([portable_path(path, Path.cwd()) for path in paths], 3)
        super().__init__(f"it would replace {names}, which no build wrote. Move that away, or delete it.")


def discard(path: AnyPath) -> None:
    """Remove a file or folder that has a marker in its path, if it is there."""
    if not _MARKED.search(os.path.normpath(path)):
        raise ValueError(f"{path} is neither scratch nor in {STATE_FOLDER}, so it may not be discarded")
    remove_path(path)


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """An unused scratch name in `folder`. Whatever is still there afterwards is removed."""
    make_folders(folder)
    path = folder / temporary_name()
    try:
        yield path
    finally:
        discard(path)


def scratch_in(folder: AnyPath) -> list[Path]:
    """The scratch files and folders among a folder's entries."""
    try:
        return [Path(folder, name) for name in sorted(os.listdir(folder)) if _SCRATCH.fullmatch(name)]
    except OSError:
        return []


def remove_if_empty(folder: AnyPath) -> bool:
    """Remove a folder if it is empty, and return whether it was removed."""
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


class Owned:
    """Our files in a folder that may also hold the user's. Names are relative, with forward slashes.

    `is_listed` tells whether the file of a given name is ours. By default, none is.
    """

    def __init__(self, folder: Path, is_listed: Callable[[str], object] = lambda name: False) -> None:
        self.folder = folder
        self._is_listed = is_listed

    def strangers(self, name: str) -> Iterator[str]:
        """What is not ours, and would be lost if something were put at `name`.

        That is a file or link at, below or on the way to it, or an empty folder at or below it.
        """
        parts = name.split("/")
        for end in range(1, len(parts) + 1):
            prefix = "/".join(parts[:end])
            path = os.path.join(self.folder, prefix)
            if not _is_real_folder(path):
                if os.path.lexists(path) and not self._is_listed(prefix):
                    yield prefix
                return
        yield from self._strangers_below(name)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the files that are ours, and the folders that this leaves empty."""
        for name in names:
            path = self.folder / name
            if not os.path.lexists(path) or not self._is_listed(name) or _is_real_folder(path):
                continue
            parents = [self.folder / parent for parent in Path(name).parents[:-1]]
            if not all(map(_is_real_folder, parents)):
                # What lies behind a link is not the file that we wrote.
                continue
            remove_path(path)
            for parent in parents:
                if not remove_if_empty(parent):
                    break

    def move_in(self, new: Path, name: str) -> None:
        """Put a file or folder at `name` in one step. All that it replaces must be ours."""
        if strangers := list(self.strangers(name)):
            raise NotOursError(self.folder / stranger for stranger in strangers)
        make_folders((self.folder / name).parent)
        replace_path(new, self.folder / name)

    def write(self, name: str, data: bytes, scratch: Path | None = None) -> None:
        """As `move_in`, for a small file. `scratch` is a folder on the same file system."""
        with temporary_path(scratch or self.folder) as temporary:
            write_file(temporary, data)
            self.move_in(temporary, name)

    def _strangers_below(self, name: str) -> Iterator[str]:
        entries = sorted(os.listdir(self.folder / name))
        if not entries:
            yield name
        for entry in entries:
            inner = f"{name}/{entry}"
            if _is_real_folder(self.folder / inner):
                yield from self._strangers_below(inner)
            elif not self._is_listed(inner):
                yield inner


def _is_real_folder(path: AnyPath) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
