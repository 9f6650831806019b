"""Writing so that a reader, or a crash, sees the old content or the new and never a part.

These functions replace and remove whatever they are given. ownership.py decides what they may be given.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path

TEMPORARY_PREFIX = ".tmp-"
# These functions run some twenty times for each artifact, and text is joined much faster than a Path.
AnyPath = str | Path
_TRIES = 5
# From the system's headers. The flag that swaps two paths has the same value on Linux and macOS.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# On Windows, a virus scanner or the indexer holds a new file for a moment. These are the seconds to wait.
_PAUSES = (0.0, 0.01, 0.05, 0.2, 0.5, 1.0)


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
            _flush_drive(file.fileno())


def replace_path(new: AnyPath, target: AnyPath) -> None:
    """Put the file or folder `new` in the place of whatever `target` is."""
    if _rename_suffices(new, target):
        _rename(new, target)
    elif _exchange(new, target):
        remove_path(new)
    else:
        _replace_in_two_steps(new, target)


def remove_path(path: AnyPath) -> None:
    """Remove a file, link or folder if it is there. Links are never followed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            _remove_folder(path)
        else:
            _when_free(lambda: os.unlink(path), path)


def sync_path(path: AnyPath) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt":
        _sync_on_windows(path)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            _flush_drive(descriptor)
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


def _flush_drive(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache. This empties that, for all files at once.

    It is slow, so it follows only what ends a series of writes: a folder, a manifest or a journal.
    """
    if sys.platform == "darwin":
        import fcntl

        # Network file systems don't have it.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_on_windows(path: AnyPath) -> None:
    """Windows syncs only what is open for writing. A folder can't be, nor a file while it is read-only."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        return
    os.chmod(path, mode | stat.S_IWRITE)
    try:
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
    finally:
        os.chmod(path, mode)


def _remove_folder(folder: AnyPath) -> None:
    """Remove as much of it as can be removed."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.name != "nt":
        return
    # What is left is read-only or in use. A junction looks like a folder, but leads elsewhere as a link does.
    with contextlib.suppress(OSError):
        if not getattr(os.lstat(folder), "st_reparse_tag", 0):
            for name in os.listdir(folder):
                remove_path(os.path.join(folder, name))
        _when_free(lambda: os.rmdir(folder), folder)


def _rename(new: AnyPath, target: AnyPath) -> None:
    _when_free(lambda: os.replace(new, target), target)


def _when_free(change: Callable[[], None], path: AnyPath) -> None:
    """Replace, move or remove `path`. Windows refuses that for a file that is read-only, open or mapped."""
    if os.name != "nt":
        return change()
    for pause in _PAUSES:
        time.sleep(pause)
        with contextlib.suppress(PermissionError):
            return change()
        with contextlib.suppress(OSError):
            if not os.path.islink(path):
                os.chmod(path, os.stat(path).st_mode | stat.S_IWRITE)
    remedy = "another program has it open, or you may not change it. Close that program and try again"
    raise PermissionError(errno.EACCES, remedy, os.fspath(path))


def _rename_suffices(new: AnyPath, target: AnyPath) -> bool:
    """A rename can make a new name, or replace a file with a file."""
    if not os.path.lexists(target):
        return True
    return not os.path.isdir(new) and not stat.S_ISDIR(os.lstat(target).st_mode)


def _replace_in_two_steps(new: AnyPath, target: AnyPath) -> None:
    """Move `target` aside and `new` into its place. For a moment, nothing is there."""
    aside = Path(new).with_name(f"{TEMPORARY_PREFIX}old-{Path(new).name}")
    remove_path(aside)
    _when_free(lambda: os.replace(target, aside), target)
    try:
        _rename(new, target)
    except BaseException:
        _rename(aside, target)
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
