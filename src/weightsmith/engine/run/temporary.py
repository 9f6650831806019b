"""A worker's own folder for temporary files.

It stays in the system's folder for such files: users point that at a large disk, and a socket's path, such
as a DataLoader's, must be short. A note of it is left in a folder of the project, `notes`, so that the next
run can remove it after a kill.
"""

import contextlib
import os
from pathlib import Path

from weightsmith.storage.ownership import PROCESS_PREFIX, discard


def make_temporary(notes: Path | None) -> Path:
    """Note a new folder, and then make it."""
    import tempfile

    folder = Path(tempfile.gettempdir(), f"{PROCESS_PREFIX}{os.urandom(4).hex()}")
    if notes:
        notes.mkdir(parents=True, exist_ok=True)
        (notes / folder.name).write_bytes(os.fsencode(folder.parent))
    folder.mkdir(mode=0o700)
    return folder


def remove_temporary(folder: Path, notes: Path | None) -> None:
    """Remove the folder, and then its note."""
    discard(folder)
    if notes:
        discard(notes / folder.name)


def remove_noted(notes: Path) -> None:
    """Remove the folders that an earlier run has noted and left behind."""
    for note in notes.glob(PROCESS_PREFIX + "[0-9a-f]" * 8):
        with contextlib.suppress(OSError, ValueError):
            remove_temporary(Path(os.fsdecode(note.read_bytes()), note.name), notes)
