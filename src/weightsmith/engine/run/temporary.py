"""A worker's own folder for temporary files. It is noted, so that the next run removes it after a kill.

It stays in the system's folder for such files: users point that at a large disk, and a socket's path, such
as a DataLoader's, must be short.
"""

import contextlib
import os
from pathlib import Path

from weightsmith.storage.atomic import remove_path

_PREFIX = "weightsmith-"


def make_temporary(notes: Path | None) -> Path:
    import tempfile

    folder = Path(tempfile.gettempdir(), f"{_PREFIX}{os.urandom(4).hex()}")
    if notes:
        notes.mkdir(parents=True, exist_ok=True)
        (notes / folder.name).write_bytes(os.fsencode(folder.parent))
    folder.mkdir(mode=0o700)
    return folder


def remove_temporary(folder: Path, notes: Path | None) -> None:
    remove_path(folder)
    if notes:
        remove_path(notes / folder.name)


def remove_noted(notes: Path) -> None:
    for note in notes.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            remove_temporary(Path(os.fsdecode(note.read_bytes()), note.name), notes)
