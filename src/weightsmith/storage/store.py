"""Named files in a folder, each of which appears whole or not at all."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from weightsmith.storage.atomic import make_folders, remove_empty_folders, replace_path, temporary_path

_TRIES = 5


class Store(Protocol):
    """Names are relative paths with forward slashes. Failures are OSErrors; absence is FileNotFoundError."""

    def has(self, name: str) -> bool:
        """Whether there is such a file or folder."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def names_in(self, folder: str) -> list[str]:
        """The names of a folder's files, without the folder; none if it is not there."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def download(self, name: str, target: Path) -> None: ...

    def upload(self, name: str, source: Path) -> None: ...

    def remove(self, name: str) -> None: ...


class FolderStore:
    """A store on a file system. Several processes may share it; `writer` keeps their debris apart."""

    def __init__(self, folder: Path, writer: str) -> None:
        self.folder = folder
        self.scratch = folder / "tmp" / writer

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int | None:
        try:
            return (self.folder / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.folder / folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        with temporary_path(self.scratch) as temporary:
            temporary.write_bytes(data)
            self._move_in(name, temporary)

    def download(self, name: str, target: Path) -> None:
        copy_file(self.folder / name, target)

    def upload(self, name: str, source: Path) -> None:
        with temporary_path(self.scratch) as temporary:
            copy_file(source, temporary)
            self._move_in(name, temporary)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        remove_empty_folders((self.folder / name).parent, self.folder)

    def walk(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        for parent, _, names in os.walk(self.folder / folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    path = Path(parent, name)
                    yield path.relative_to(self.folder).as_posix(), path.stat()

    def clear_scratch(self, older_than_seconds: float) -> None:
        """Remove what writers that were killed left behind."""
        for name, status in self.walk("tmp"):
            if status.st_mtime < time.time() - older_than_seconds:
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()

    def _move_in(self, name: str, temporary: Path) -> None:
        """Give a whole file in `scratch` its name."""
        target = self.folder / name
        for tries_left in reversed(range(_TRIES)):
            try:
                make_folders(target.parent)
                replace_path(temporary, target)
                return
            except (FileNotFoundError, FileExistsError):
                # Another process has removed the folder, which it found empty.
                if not tries_left:
                    raise


def copy_file(source: Path, target: Path) -> None:
    """A real copy, never a link, so that editing one leaves the other. Btrfs and XFS share the blocks."""
    make_folders(target.parent)
    if hasattr(os, "copy_file_range"):
        with contextlib.suppress(OSError), open(source, "rb") as old, open(target, "wb") as new:
            while os.copy_file_range(old.fileno(), new.fileno(), 1 << 28):
                pass
            if os.fstat(new.fileno()).st_size == os.fstat(old.fileno()).st_size:
                return
    shutil.copyfile(source, target)


def make_executable(path: Path) -> None:
    """For whoever may read it."""
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)
