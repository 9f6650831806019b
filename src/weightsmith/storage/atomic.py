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
# From the system's headers. The flag that swaps two paths has the same value on Linux and macOS.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def make_folders(folder: AnyPath) -> None:
    """As `os.makedirs`, but quicker where the folder exists."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)


def write_atomically(path: AnyPath, data: bytes, scratch: Path | None = None, durable: bool = False) -> None:
    """Make `data` the content of `path` in one step. For `scratch`, see `make_atomically`."""
    make_atomically(path, lambda temporary: write_file(temporary, data, durable), scratch)


def make_atomically(path: AnyPath, write: Callable[[str], None], scratch: Path | None = None) -> None:
    """Have `write` make the file under a temporary name, and then move it to `path`.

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
    """Write a file in place. With `durable`, wait until its content is on the disk."""
    with open(path, "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def replace_path(new: AnyPath, target: AnyPath) -> None:
    """Put the file or folder `new` in the place of whatever `target` is."""
    if _rename_suffices(new, target):
        os.replace(new, target)
    elif _exchange(new, target):
        remove_path(new)
    else:
        _replace_in_two_steps(new, target)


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
    flags = os.O_RDWR if os.name == "nt" else os.O_RDONLY
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems refuse folders.
        if not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def sync_contents(folder: Path) -> None:
    """Sync everything below `folder`, but not the folder itself: enough if its entries are moved out."""
    for parent, folders, names in os.walk(folder):
        for name in (*names, *folders):
            sync_path(os.path.join(parent, name))


def sync_tree(folder: Path) -> None:
    """Sync a folder and everything below it."""
    sync_contents(folder)
    sync_path(folder)


def temporary_name() -> str:
    """A new random name, which marks a file or folder as our scratch."""
    return f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


def _rename_suffices(new: AnyPath, target: AnyPath) -> bool:
    """A rename can make a new name, or replace a file with a file."""
    if not os.path.lexists(target):
        return True
    return not os.path.isdir(new) and not stat.S_ISDIR(os.lstat(target).st_mode)


def _replace_in_two_steps(new: AnyPath, target: AnyPath) -> None:
    """Move `target` aside and `new` into its place. For a moment, nothing is there."""
    aside = Path(new).with_name(f"{TEMPORARY_PREFIX}old-{Path(new).name}")
    remove_path(aside)
    os.replace(target, aside)
    try:
        os.replace(new, target)
    except BaseException:
        os.replace(aside, target)
        raise
    remove_path(aside)


def _exchange(first: AnyPath, second: AnyPath) -> bool:
    """Swap two paths in one step. Returns False where the system can't."""
    import ctypes

    first_name = os.fsencode(first)
    second_name = os.fsencode(second)
    status = -1
    # An older C library lacks the function.
    with contextlib.suppress(AttributeError, OSError):
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            status = libc.renameat2(_AT_FDCWD, first_name, _AT_FDCWD, second_name, _RENAME_EXCHANGE)
        elif sys.platform == "darwin":
            status = ctypes.CDLL(None).renamex_np(first_name, second_name, _RENAME_EXCHANGE)
    return status == 0
