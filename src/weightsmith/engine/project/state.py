"""The folder .weightsmith/: the files that one command leaves for the next, and the project's lock."""

import contextlib
import errno
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.locks import locked
from weightsmith.storage.ownership import STATE_FOLDER, discard

T = TypeVar("T")

# Raise it when a file here changes its meaning. Files of another version are ignored.
_HEADER = b"weightsmith state 1\n"
_CHECKSUM_SIZE = 4
# Tells a doit that one of our own tasks starts not to wait for the lock that we hold.
_LOCK_HELD_VARIABLE = "WEIGHTSMITH_LOCK_HELD"


class ReadOnlyError(WeightsmithError):
    """The project can be looked at, but nothing can be built in it."""


class State:
    """The files of .weightsmith/. Any of them may be missing or damaged, which costs only time."""

    def __init__(self, root: Path) -> None:
        self.folder = root / STATE_FOLDER
        self.scratch = self.folder / "tmp"

    def load(self, name: str, kind: type[T]) -> T | None:
        """The value saved under `name`, or None if it is missing, damaged or of another version."""
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                content = file.readall()
            body = content[len(_HEADER) + _CHECKSUM_SIZE :]
            if content.startswith(_HEADER + _checksum(body)):
                return msgspec.msgpack.decode(body, type=kind)
        except (OSError, msgspec.MsgspecError):
            pass
        return None

    def save(self, name: str, value: Any) -> None:
        """Save a value if possible: a read-only project or a full disk must not fail a finished build."""
        body = msgspec.msgpack.encode(value)
        content = _HEADER + _checksum(body) + body
        path = f"{self.folder}/{name}"
        parent = os.path.dirname(path)
        with contextlib.suppress(OSError):
            if not os.path.isdir(parent):
                self.make_folder(Path(parent))
            write_atomically(path, content, self.make_folder(self.scratch))

    def remove(self, name: str) -> None:
        discard(f"{self.folder}/{name}")

    def make_folder(self, folder: Path) -> Path:
        """Make a folder below .weightsmith/, clearing away a file that stands in its place."""
        if folder.is_dir():
            return folder
        if folder != self.folder:
            self.make_folder(folder.parent)
        # Another thread may have made it since the first look.
        if os.path.lexists(folder) and not folder.is_dir():
            discard(folder)
        folder.mkdir(exist_ok=True)
        if folder == self.folder:
            (folder / ".gitignore").write_text("*\n")
        return folder


@contextlib.contextmanager
def project_lock(root: Path) -> Iterator[bool]:
    """Keep other commands from building in the project during the block.

    Yields False, without waiting, if a process that started this one holds the lock.
    """
    if os.environ.get(_LOCK_HELD_VARIABLE) == str(root):
        yield False
        return
    state = State(root)
    with contextlib.ExitStack() as stack:
        try:
            lock = state.make_folder(state.folder) / "lock"
            if lock.is_dir():
                discard(lock)
            stack.enter_context(locked(lock, _say_waiting))
        except OSError as error:
            message = f"{state.folder} can't be written to: {error.strerror}"
            if isinstance(error, PermissionError) or error.errno == errno.EROFS:
                raise ReadOnlyError(message) from None
            raise WeightsmithError(message) from None
        os.environ[_LOCK_HELD_VARIABLE] = str(root)
        try:
            yield True
        finally:
            os.environ.pop(_LOCK_HELD_VARIABLE, None)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE)


def _say_waiting() -> None:
    print("waiting for another build in this project to finish", file=sys.stderr, flush=True)
