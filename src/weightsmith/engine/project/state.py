"""The files of .weightsmith/. Any of them may be missing or damaged, which costs only time."""

import contextlib
import os
import zlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from weightsmith.storage.atomic import write_atomically
from weightsmith.storage.ownership import STATE_FOLDER, discard

T = TypeVar("T")

# Inside the artifacts folder, so that publishing is a rename.
STAGING = ".staging"
# Raise it when a file here changes its meaning. Files of another version are ignored.
_HEADER = b"weightsmith state 1\n"
_CHECKSUM_SIZE = 4


class State:
    def __init__(self, root: Path) -> None:
        self.folder = root / STATE_FOLDER
        self.scratch = self.folder / "tmp"

    def load(self, name: str, kind: type[T]) -> T | None:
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
        """A read-only project or a full disk is no reason to fail what has succeeded."""
        body = msgspec.msgpack.encode(value)
        path, content = f"{self.folder}/{name}", _HEADER + _checksum(body) + body
        with contextlib.suppress(OSError):
            if not os.path.isdir(parent := os.path.dirname(path)):
                self.make_folder(Path(parent))
            write_atomically(path, content, self.make_folder(self.scratch))

    def remove(self, name: str) -> None:
        discard(f"{self.folder}/{name}")

    def make_folder(self, folder: Path) -> Path:
        """Make a folder below .weightsmith/, clearing away a file that stands in its place."""
        if not folder.is_dir():
            if folder != self.folder:
                self.make_folder(folder.parent)
            if os.path.lexists(folder) and not folder.is_dir():
                discard(folder)
            folder.mkdir(exist_ok=True)
            if folder == self.folder:
                (folder / ".gitignore").write_text("*\n")
        return folder


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE)
