"""A cheap proof that a file has not changed: its size, mtime, ctime and inode.

ctime can't be set back, so an edit under the same size and mtime shows. A changed stamp proves
nothing: it only sends the build to look at the content.
"""

import os
import time

Stamp = tuple[int, int, int, int] | None

_SECOND = 1_000_000_000
_64_BITS = 2**64 - 1


def stamp(path: str | os.PathLike[str]) -> Stamp:
    """None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns & _64_BITS, status.st_ctime_ns, inode(status)


def inode(status: os.stat_result) -> int:
    """Folded to the 64 bits that our records hold. ReFS, as on a Windows Dev Drive, has 128."""
    return (status.st_ino ^ status.st_ino >> 64) & _64_BITS


def settled_stamp(path: str | os.PathLike[str]) -> Stamp:
    """A stamp that any later write will change. Read the file only after this returns.

    Two writes within one tick of the file system's clock get the same times, so wait for the tick to end.
    """
    found = stamp(path)
    if found is not None:
        changed = found[1] if os.name == "nt" else found[2]
        tick = 2 * _SECOND if changed % _SECOND == 0 else _SECOND // 50
        if 0 <= (age := time.time_ns() - changed) < tick:
            time.sleep((tick - age) / _SECOND)
    return found
