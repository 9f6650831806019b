"""Giving a large file a second name that takes no space.

Where the file system can, the new file is a clone, and each can be changed without the other. Otherwise it
is a hard link. An edit in place then changes both, so whoever uses one must verify it. Making or removing a
link also changes the stamp of the other name.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from weightsmith.storage.atomic import AnyPath, make_folders
from weightsmith.storage.ownership import Owned, discard, temporary_path

# A smaller file is copied: that costs little, and its copy survives an edit.
LARGE_BYTES = 50_000_000
# From linux/fs.h.
_FICLONE = 0x40049409


def share_file(source: AnyPath, target: AnyPath, even_if_linked: bool = False) -> bool:
    """Make the new file `target` with the blocks of `source`. False if that is small, or it can't be done.

    `target` must be scratch. A file that has a second name already gets no third, so that an edit reaches one
    other place at most. `even_if_linked` allows one, for a name that will soon be gone.
    """
    try:
        before = os.stat(source)
        if before.st_size < LARGE_BYTES:
            return False
        make_folders(os.path.dirname(target))
        if _clone(source, target):
            return True
        is_ours = os.name != "posix" or before.st_uid == os.geteuid()
        if not is_ours or (before.st_nlink > 1 and not even_if_linked):
            return False
        os.link(source, target)
    except OSError:
        return False
    # Another job may have linked it at the same moment, and some network file systems don't count links.
    if os.stat(target).st_nlink != before.st_nlink + 1:
        discard(target)
        return False
    return True


def link_in_place_of(source: Path, copy: Path) -> bool:
    """Replace a copy of `source`, which must be scratch, by a hard link. False if that can't be done."""
    try:
        if not source.samefile(copy):
            with temporary_path(copy.parent) as link:
                os.link(source, link)
                discard(copy)
                Owned(copy.parent).move_in(link, copy.name)
    except OSError:
        return False
    return True


def link_for_reading(link: Path, file: Path) -> None:
    """Have a file appear at `link`, in a temporary folder, for a library that needs another name for it.

    Windows allows symbolic links only in developer mode. Without them it is a hard link, or from another disk
    a copy, and a folder is left out.
    """
    with contextlib.suppress(OSError):
        link.symlink_to(file.absolute())
    if link.exists() or not file.is_file():
        return
    try:
        os.link(file.resolve(), link)
    except OSError:
        shutil.copyfile(file, link)


def is_shared(status: os.stat_result) -> bool:
    """Whether a large file has another name, so that removing this one would free no space."""
    return status.st_nlink > 1 and status.st_size >= LARGE_BYTES


def make_like_new(path: Path) -> None:
    """Give a link the time and the permissions that a copy would have. Its folder must be new too."""
    os.utime(path)
    path.chmod(path.parent.stat().st_mode & 0o666)


def _clone(source: AnyPath, target: AnyPath) -> bool:
    """Make a reflink, as Btrfs and XFS can. After a failure there is no `target`."""
    if sys.platform == "linux":
        import fcntl

        with open(source, "rb") as old, open(target, "xb") as new, contextlib.suppress(OSError):
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
        discard(target)
    return False
