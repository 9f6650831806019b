"""Writing so that a reader, or a crash, sees the old content or the new and never a part.

These functions replace and remove whatever they are given. ownership.py decides what they may be given.
"""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path

TEMPORARY_PREFIX = ".tmp-"
# These functions run some twenty times for each artifact, and text is joined much faster than a Path.
AnyPath = str | Path
_TRIES = 5


def make_folders(folder: AnyPath) -> None:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)


def write_atomically(path: AnyPath, data: bytes, scratch: Path | None = None, durable: bool = False) -> None:
    make_atomically(path, lambda temporary: write_file(temporary, data, durable), scratch)


def make_atomically(path: AnyPath, write: Callable[[str], None], scratch: Path | None = None) -> None:
    """`write` makes the file under another name, and then it is moved to `path`.

    `scratch` is a folder on the same file system, for callers that clear debris in one place.
    """
    parent = os.path.dirname(path) or os.curdir
    make_folders(scratch or parent)
    temporary = os.path.join(scratch or parent, temporary_name())
    try:
        write(temporary)
        for tries_left in reversed(range(_TRIES)):
            try:
                make_folders(parent)
                return replace_path(temporary, path)
            except (FileNotFoundError, FileExistsError):
                # Another process has removed the folder, which it found empty.
                if not tries_left:
                    raise
    except BaseException:
        remove_path(temporary)
        raise


def write_file(path: AnyPath, data: bytes, durable: bool = False) -> None:
    with open(path, "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def replace_path(new: AnyPath, target: AnyPath) -> None:
    """Put the file or folder `new` in the place of whatever `target` is."""
    if not os.path.lexists(target) or not (os.path.isdir(new) or stat.S_ISDIR(os.lstat(target).st_mode)):
        os.replace(new, target)
    elif _exchange(new, target):
        remove_path(new)
    else:
        aside = Path(new).with_name(f"{TEMPORARY_PREFIX}old-{Path(new).name}")
        remove_path(aside)
        os.replace(target, aside)
        try:
            os.replace(new, target)
        except BaseException:
            os.replace(aside, target)
            raise
        remove_path(aside)


def remove_path(path: AnyPath) -> None:
    """Remove a file, link or folder if it is there. Links are never followed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


def sync_path(path: AnyPath) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt" and os.path.isdir(path):
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems refuse folders.
        if not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def sync_contents(folder: Path) -> None:
    """Everything below `folder`, which is enough if that is moved out of it."""
    for parent, folders, names in os.walk(folder):
        for name in (*names, *folders):
            sync_path(os.path.join(parent, name))


def sync_tree(folder: Path) -> None:
    sync_contents(folder)
    sync_path(folder)


def temporary_name() -> str:
    return f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


def _exchange(first: AnyPath, second: AnyPath) -> bool:
    """Swap two paths in one step, where the system can: a rename can't replace a folder."""
    import ctypes

    names = os.fsencode(first), os.fsencode(second)
    current_folder, swap = -100, 2
    try:
        if sys.platform == "linux":
            arguments = (current_folder, names[0], current_folder, names[1], swap)
            return bool(ctypes.CDLL(None).renameat2(*arguments) == 0)
        return sys.platform == "darwin" and bool(ctypes.CDLL(None).renamex_np(*names, swap) == 0)
    except (AttributeError, OSError):
        return False
