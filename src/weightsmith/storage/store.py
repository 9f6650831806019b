"""Stores of named files, each of which appears whole or not at all, and the one way to copy a file."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from weightsmith.progress import counting
from weightsmith.storage.atomic import AnyPath, make_atomically, make_folders, write_atomically
from weightsmith.storage.ownership import Owned, discard
from weightsmith.storage.paths import files_under
from weightsmith.storage.sharing import make_like_new, share_file

# A cache's folder may have other uses. Our files there are named after digests, or are scratch.
_CACHE_NAME = re.compile(
    r"v1/(blobs|inputs)/[0-9a-f]{2}/[0-9a-f]{64}"
    r"|v1/entries(/[0-9a-f]{32}){3}\.json"
    r"|tmp/([0-9a-f]{12}/)?\.tmp-[0-9a-f]{16}"
)
_COPY_STEP = 1 << 26


def is_cache_name(name: str) -> bool:
    """Whether a file in a store has a name that only we would give it."""
    return _CACHE_NAME.fullmatch(name) is not None


class Store(Protocol):
    """Where a cache keeps its files: a folder, or a URL.

    Names are relative paths with forward slashes. Failures are OSErrors; absence is FileNotFoundError.
    """

    def has(self, name: str) -> bool:
        """Whether there is such a file or folder."""

    def size(self, name: str) -> int | None:
        """The file's size in bytes, or None if there is no such file."""

    def names_in(self, folder: str) -> list[str]:
        """The names of a folder's files, without the folder; none if it is not there."""

    def read(self, name: str) -> bytes:
        """The content of a small file."""

    def write(self, name: str, data: bytes) -> None:
        """Store a small file, replacing any of that name."""

    def download(self, name: str, target: Path) -> None:
        """Copy a file out of the store, making the target's folder."""

    def upload(self, name: str, source: Path) -> None:
        """Copy a file into the store, replacing any of that name."""

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""


class FolderStore:
    """A `Store` on a file system. Several processes may share it; `writer` keeps their debris apart."""

    def __init__(self, folder: Path, writer: str) -> None:
        self.folder = folder
        self.scratch = folder / "tmp" / writer

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int | None:
        try:
            return os.stat(self._path(name)).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self._path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        write_atomically(self._path(name), data, self.scratch)

    def download(self, name: str, target: Path) -> None:
        copy_file(self.folder / name, target)

    def upload(self, name: str, source: Path) -> None:
        make_atomically(self._path(name), lambda temporary: copy_file(source, temporary), self.scratch)

    def share_out(self, name: str, target: Path) -> bool:
        """As `download`, but without a copy. Returns whether `share_file` could do that."""
        if not share_file(self._path(name), target):
            return False
        make_like_new(target)
        return True

    def share_in(self, name: str, source: Path) -> bool:
        """As `upload`, but without a copy. Returns whether `share_file` could do that."""

        def share(temporary: str) -> None:
            if not share_file(source, temporary):
                raise OSError("it can't be shared")

        try:
            make_atomically(self._path(name), share, self.scratch)
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        Owned(self.folder, is_cache_name).remove([name])

    def walk(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        """Our files below a folder of the store."""
        names = (f"{folder}/{name}" for name in files_under(self._path(folder)))
        for name in filter(is_cache_name, names):
            with contextlib.suppress(FileNotFoundError):
                yield name, os.stat(self._path(name))

    def clear_scratch(self, older_than_seconds: float) -> None:
        """Remove what writers that were killed left behind."""
        for name, status in self.walk("tmp"):
            if status.st_mtime < time.time() - older_than_seconds:
                with contextlib.suppress(OSError):
                    discard(self.folder / name)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def copy_file(source: AnyPath, target: AnyPath, keep_mode: bool = False) -> None:
    """Copy a file, making the target's folder. With `keep_mode`, copy its permissions too.

    It is a real copy, never a link, so editing one file leaves the other. Btrfs and XFS share the blocks.
    """
    make_folders(os.path.dirname(target) or os.curdir)
    _copy_content(source, target)
    if keep_mode:
        shutil.copymode(source, target)


def make_executable(path: Path) -> None:
    """Let everyone who may read the file run it."""
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)


def _copy_content(source: AnyPath, target: AnyPath) -> None:
    if hasattr(os, "copy_file_range"):
        # Unlike shutil's way, this call lets the file system share the blocks. Not every one supports it.
        with contextlib.suppress(OSError), open(source, "rb", 0) as old, open(target, "wb", 0) as new:
            size = os.fstat(old.fileno()).st_size
            with counting(size) as advance:
                while copied := os.copy_file_range(old.fileno(), new.fileno(), _COPY_STEP):
                    advance(copied)
            if os.fstat(new.fileno()).st_size == size:
                return
    shutil.copyfile(source, target)
