"""A cheap proof that a file has not changed: its size, mtime, ctime and inode.

ctime can't be set back, so an edit under the same size and mtime shows. A changed stamp proves
nothing: it only sends the build to look at the content.
"""

import os
import time

# None stands for a file that does not exist.
Stamp = tuple[int, int, int, int] | None

# Times are in nanoseconds.
_SECOND = 1_000_000_000
# How long a file system's clock may stand still. Some, such as FAT, record only whole seconds.
_FINE_TICK = _SECOND // 50
_COARSE_TICK = 2 * _SECOND
_64_BITS = 2**64 - 1


def stamp(path: str | os.PathLike[str]) -> Stamp:
    """The file's stamp, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns & _64_BITS, status.st_ctime_ns, inode(status)


def inode(status: os.stat_result) -> int:
    """The inode, folded to the 64 bits that our records hold. ReFS, as on a Windows Dev Drive, has 128."""
    return (status.st_ino ^ status.st_ino >> 64) & _64_BITS


def stable_stamp(path: str | os.PathLike[str]) -> Stamp:
    """A stamp that any later write will change. Read the file only after this returns.

    Two writes within one tick of the file system's clock get the same times, so wait for the tick to end.
    """
    current = stamp(path)
    if current is None:
        return None
    _, mtime, ctime, _ = current
    # On Windows, ctime is when the file was created.
    changed = mtime if os.name == "nt" else ctime
    tick = _COARSE_TICK if changed % _SECOND == 0 else _FINE_TICK
    age = time.time_ns() - changed
    if 0 <= age < tick:
        time.sleep((tick - age) / _SECOND)
    return current
